"""Forwards a request to a cluster and its response back. No credential crosses in either direction."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any
from urllib.parse import quote, unquote, urlsplit, urlunsplit

import httpx2
from fastapi import Request, Response, WebSocket, WebSocketDisconnect
from httpx2.websockets import AsyncWebSocketSession, HTTPXWSException, WebSocketUpgradeError
from httpx2.websockets import WebSocketDisconnect as UpstreamClosed
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from raygate.domain.errors import Invalid, RaygateError, Unavailable

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-", b"te:", b"trailer", b"transfer-encoding", b"upgrade:")
# Kubernetes' API server may be on the way, and would act on the last two with the gateway's credentials.
_NOT_SENT = (
    *_HOP_BY_HOP,
    *(b"host:", b"expect:", b"sec-websocket-", b"forwarded:", b"x-forwarded-", b"cookie:"),
    *(b"authorization:", b"x-ray-authorization:", b"x-raygate-", b"impersonate-", b"x-remote-"),
)
# These response headers would act on the gateway's whole origin.
_NOT_RETURNED = (
    *_HOP_BY_HOP,
    *(b"date:", b"server:", b"set-cookie", b"clear-site-data:", b"service-worker-allowed:", b"www-authenticate:"),
    *(b"strict-transport-security:", b"alt-svc:", b"nel:", b"report-to:", b"x-accel-redirect:"),
)
# Without allow-same-origin, a page has an origin of its own.
_SANDBOX_HEADERS = [
    (b"content-security-policy", b"sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads"),
    (b"x-content-type-options", b"nosniff"),
]
_CONNECT_TIMEOUT_ONLY = httpx2.Timeout(None, connect=5)
_LARGEST_MESSAGE = 16 * 2**20  # As uvicorn has it for the other direction.
_NO_STATUS, _ABNORMAL = 1005, 1006


class BadGateway(RaygateError):
    """The cluster dropped a forwarded request."""

    status = 502


def target_of(connection: HTTPConnection, after: int) -> str:
    """Return the path and query to forward, as the caller encoded them.

    The gateway's prefix and the next `after` segments are cut off. Raises Invalid for a . or .. segment.
    """
    prefix = connection.scope["root_path"]
    skip = after + (prefix.count("/") if connection.scope["path"].startswith(f"{prefix}/") else 0)
    path = quote(connection.scope["raw_path"], safe="/%!$&'()*+,;=:@")
    # A proxy on the way would resolve these, and the request would arrive somewhere else.
    if {".", ".."} & set(unquote(path).split("/")):
        raise Invalid("a path may not have . or .. as a segment")
    query = quote(connection.scope["query_string"], safe="/%!$&'()*+,;=:@?[]")
    return "/" + "/".join(path.split("/")[skip + 1 :]) + (f"?{query}" if query else "")


def request_headers(connection: HTTPConnection) -> Headers:
    """Return the headers to forward: the caller's without credentials and hop-by-hop ones, plus X-Forwarded-*."""
    origin = {
        b"x-forwarded-for": connection.client.host if connection.client else "",
        b"x-forwarded-host": connection.headers.get("host", ""),
        b"x-forwarded-proto": "https" if connection.url.is_secure else "http",
    }
    return [*_without(connection.headers.raw, _NOT_SENT), *((k, v.encode("latin-1")) for k, v in origin.items())]


def _without(headers: Iterable[tuple[bytes, bytes]], unwanted: tuple[bytes, ...]) -> Headers:
    """Drop the headers that Connection names, and those in `unwanted`: name prefixes, or whole names with a colon."""
    given = [(name.lower(), value) for name, value in headers]
    named = [
        word.strip().lower() + b":" for name, value in given if name == b"connection" for word in value.split(b",")
    ]
    return [(name, value) for name, value in given if not (name + b":").startswith((*unwanted, *named))]


class Forwarded(Response):
    """Streams a request to a cluster and its response back. Cancels both if the caller disconnects."""

    def __init__(
        self, client: httpx2.AsyncClient, request: Request, target: str, headers: Headers, body: AsyncIterator[bytes]
    ) -> None:
        super().__init__()
        self._client = client
        self._body_read = asyncio.Event()
        has_body = "transfer-encoding" in request.headers or request.headers.get("content-length", "0") != "0"
        if not has_body:
            self._body_read.set()
        content = self._read_body(body) if has_body else None
        self._request = client.build_request(
            request.method, target, headers=headers, content=content, timeout=_CONNECT_TIMEOUT_ONLY
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _first_of(self._exchange(send), self._wait_for_disconnect(receive))

    async def _read_body(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for chunk in body:
            yield chunk
        self._body_read.set()

    async def _wait_for_disconnect(self, receive: Receive) -> None:
        await self._body_read.wait()
        while (await receive())["type"] != "http.disconnect":
            pass

    async def _exchange(self, send: Send) -> None:
        try:
            answer = await self._client.send(self._request, stream=True)
        except httpx2.TransportError as error:
            raise _unreachable(error) from None
        async with contextlib.aclosing(answer):
            headers = [
                (name, self._relative(value) if name == b"location" else value)
                for name, value in _without(answer.headers.raw, _NOT_RETURNED)
            ]
            await send(
                {"type": "http.response.start", "status": answer.status_code, "headers": headers + _SANDBOX_HEADERS}
            )
            # An answer that breaks off gets no proper end, so that the caller does not take it for whole.
            with contextlib.suppress(httpx2.TransportError):
                async for chunk in answer.aiter_raw():
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                await send({"type": "http.response.body"})

    def _relative(self, location: bytes) -> bytes:
        """Rewrite a Location header that names the cluster's own address to the same path on the gateway."""
        base = urlsplit(str(self._client.base_url))
        with contextlib.suppress(ValueError):
            url = urlsplit(location.decode("latin-1"))
            if url.netloc in ("", base.netloc):
                path = url.path.removeprefix(base.path.rstrip("/"))
                return urlunsplit(("", "", path, url.query, url.fragment)).encode("latin-1")
        return location


async def forward_socket(client: httpx2.AsyncClient, socket: WebSocket, target: str) -> None:
    """Connect a caller's WebSocket to `target` on the cluster, and copy messages both ways until one side closes."""
    async with contextlib.AsyncExitStack() as stack:
        connecting = client.websocket(
            target,
            headers=request_headers(socket),
            subprotocols=socket.scope["subprotocols"] or None,
            max_message_size_bytes=_LARGEST_MESSAGE,
            queue_size=1,
            keepalive_ping_interval_seconds=None,
            timeout=_CONNECT_TIMEOUT_ONLY,
        )
        try:
            upstream = await stack.enter_async_context(connecting)
        except WebSocketUpgradeError as error:
            await socket.send_denial_response(Response("the app refuses this WebSocket", error.response.status_code))
            return
        except httpx2.TransportError as error:
            raise _unreachable(error) from None
        await socket.accept(upstream.subprotocol)
        with contextlib.suppress(HTTPXWSException, WebSocketDisconnect):
            await _first_of(_copy_to_upstream(socket, upstream), _copy_to_caller(socket, upstream))


async def _copy_to_upstream(socket: WebSocket, upstream: AsyncWebSocketSession) -> None:
    while (message := await socket.receive())["type"] == "websocket.receive":
        text = message.get("text")
        await (upstream.send_bytes(message["bytes"]) if text is None else upstream.send_text(text))
    await upstream.close(_sendable(message["code"]), message.get("reason"))


async def _copy_to_caller(socket: WebSocket, upstream: AsyncWebSocketSession) -> None:
    try:
        while True:
            data: Any = getattr(await upstream.receive(), "data", None)
            if data is not None:
                await (socket.send_text(data) if isinstance(data, str) else socket.send_bytes(bytes(data)))
    except UpstreamClosed as closed:
        await socket.close(_sendable(closed.code), closed.reason)


def _sendable(code: int) -> int:
    """Replace the two close codes that WebSocket forbids in a close frame."""
    return {_NO_STATUS: 1000, _ABNORMAL: 1011}.get(code, int(code))


async def _first_of(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run coroutines until the first one ends, cancel the others, and raise any error."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result


def _unreachable(error: httpx2.TransportError) -> RaygateError:
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
        return Unavailable("the cluster does not take connections; try again shortly")
    return BadGateway("the cluster dropped the request, which may have taken effect")
