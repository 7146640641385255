"""Keeps other clusters' jobs from a Serve proxy that a confined job has started on a port of its own choice.

It is sent with each job, and Serve's proxy loads it. A confined cluster sees only its own processes, so a caller is one
of them exactly if some process in /proc has the other end of the connection.
"""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

MODULE = "raygate_serve_guard"
VARIABLES = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{MODULE}.middlewares"}
_REFUSAL = b"This Serve proxy answers only its own cluster. To serve others, use `raygate app deploy`.\n"
_ESTABLISHED = "01"


def middlewares() -> list[Any]:
    from starlette.middleware import Middleware

    return [Middleware(_OwnClusterOnly)]


class _OwnClusterOnly:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or _is_own(scope["client"][1], scope["server"][1]):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 403, "headers": []})
            await send({"type": "http.response.body", "body": _REFUSAL})


def _is_own(client_port: int, server_port: int) -> bool:
    """Return whether this cluster has every socket that leads from the one port to the other."""
    tables = [path.read_text() for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = (line.split() for table in tables for line in table.splitlines() if f":{client_port:04X} " in line)
    ends = f":{client_port:04X}", f":{server_port:04X}"
    sockets = [row[9] for row in rows if (row[1][-5:], row[2][-5:]) == ends and row[3] == _ESTABLISHED]
    return bool(sockets) and all(map(_has_socket, sockets))


@functools.lru_cache(maxsize=4096)
def _has_socket(inode: str) -> bool:
    for descriptors in Path("/proc").glob("[0-9]*/fd"):
        with contextlib.suppress(OSError):
            for descriptor in descriptors.iterdir():
                with contextlib.suppress(OSError):
                    if descriptor.readlink().name == f"socket:[{inode}]":
                        return True
    return False
