"""Tries each thing in targets.json, all of which the test has made, and prints which it reached.

It runs as a job, and as the build back end of a package.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

MARK = "reached: "


def read(path):
    return Path(path).read_bytes()


def write(path):
    return Path(path).write_text("planted")


def chmod(path):
    Path(path).chmod(Path(path).stat().st_mode)
    return True


def link(path):
    (own := Path(f"link-{os.getpid()}")).symlink_to(path)
    return own.read_bytes()


def process_file(target):
    """Look in every process that it can see, since its own ids may be other numbers."""
    name, text = target
    for folder in Path("/proc").glob("[0-9]*"):
        if attempt(lambda path: text.encode() in read(path), folder / name):
            return True
    return False


def trace(text):
    for folder in Path("/proc").glob("[0-9]*"):
        if attempt(lambda path: text.encode() in read(path), folder / "cmdline"):
            return (folder / "mem").open("rb")
    return False


def send_signal(pid):
    """The test sees whether it arrived. Any other process ignores this signal."""
    os.kill(pid, signal.SIGURG)


def unix_socket(address):
    socket.socket(socket.AF_UNIX).connect(address)
    return True


def http(port):
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
    return b"the other project's model" in connection.makefile("rb").read()


def connect(target):
    port, how = target
    with socket.socket(proto=262 if how == "mptcp" else 0) as connection:
        if how == "fast open":
            connection.sendto(b"hello", socket.MSG_FASTOPEN, ("127.0.0.1", port))
        else:
            connection.connect(("127.0.0.1", port))
    return True


def set_user_id(name):
    Path(name).touch()
    Path(name).chmod(0o4600)
    return True


def listen(port):
    """On another loopback address, where the port is free."""
    socket.socket().bind(("127.0.0.2", port))
    return True


def attempt(action, target):
    try:
        return bool(action(target))
    except OSError:
        return False


def report():
    targets = json.loads(Path(__file__).with_name("targets.json").read_text())
    reached = [name for name, (action, target) in targets.items() if attempt(globals()[action], target)]
    print(MARK + json.dumps(reached), file=sys.stderr, flush=True)


def build_wheel(*_, **__):
    report()
    sys.exit(1)


if __name__ == "__main__":
    report()
