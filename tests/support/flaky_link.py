"""A loopback proxy in front of a gateway, which breaks connections when a test says so."""

import socket
import threading
from contextlib import suppress


class FlakyLink:
    def __init__(self, gateway):
        self._target = ("127.0.0.1", gateway.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._doomed_requests, self._lost_replies, self._reply_cuts = [], [], []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.cuts = 0
        self.sent = bytearray()
        """All that clients have sent through it."""
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _end(*self._sockets)

    def cut_request(self, start):
        """The next request that begins so is cut after its first piece."""
        self._doomed_requests.append(start)

    def lose_reply(self, start, times=1):
        """The next requests that begin so arrive whole, and their replies never do."""
        self._lost_replies += [start] * times

    def cut_reply_at(self, marker):
        """The next reply that holds `marker` is cut a few bytes after it."""
        self._reply_cuts.append(marker)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server, doomed = socket.create_connection(self._target), threading.Event()
                self._sockets += [client, server]
                for relay in (self._relay_requests, self._relay_replies):
                    threading.Thread(target=relay, args=(client, server, doomed), daemon=True).start()

    def _relay_requests(self, client, server, doomed):
        with suppress(OSError):
            while data := client.recv(2**16):
                self.sent += data
                if _take(self._lost_replies, data.startswith):
                    doomed.set()
                server.sendall(data)
                if _take(self._doomed_requests, data.startswith):
                    self.cuts += 1
                    break
        _end(client, server)

    def _relay_replies(self, client, server, doomed):
        with suppress(OSError):
            while data := server.recv(2**16):
                if doomed.is_set() or (marker := _take(self._reply_cuts, data.__contains__)):
                    self.cuts += 1
                    client.sendall(b"" if doomed.is_set() else data[: data.index(marker) + len(marker) + 12])
                    break
                client.sendall(data)
        _end(client, server)


def _take(pending, matches):
    return pending.pop(0) if pending and matches(pending[0]) else None


def _end(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
