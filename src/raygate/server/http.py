"""The listening socket, and uvicorn as the gateway needs it."""

import contextlib
import errno
import socket
import ssl
from collections.abc import Callable, Iterator

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from raygate.domain.config import Tls
from raygate.domain.errors import Invalid

_SHUTDOWN_GRACE = 5
_KEEP_ALIVE = 75  # Above the idle limits of common proxies and clients, so that they close first.


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket. Raises Invalid, with advice, if the address cannot be used."""
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise Invalid(f"port {port} on {host} is in use; stop what has it, or choose another with --port") from None
        raise Invalid(f"cannot listen on {host} port {port}: {error}") from None


def own_url(listener: socket.socket, secure: bool, prefix: str) -> str:
    """Return the URL at which this machine reaches the listening socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}{prefix}"


class _AbruptWebSockets(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        """Drop the connection. Ray's client would take a close frame for the job's end, and exit with success."""
        self.transport.close()


class HttpServer(uvicorn.Server):
    """uvicorn, set up for the gateway. It calls `on_serving` once it accepts requests."""

    def __init__(self, app: FastAPI, tls: Tls | None, on_serving: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            ws=_AbruptWebSockets,
            ws_ping_timeout=None,  # A missed pong would send a close frame too.
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE,
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        try:
            config.load()
        except (OSError, ssl.SSLError) as error:
            raise Invalid(f"cannot use server.tls: {error}; it takes a PEM certificate and its key") from None
        super().__init__(config)
        self._on_serving = on_serving

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_serving()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers, since the gateway has its own."""
        yield
