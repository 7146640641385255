"""Applies a project's concurrency limits to each request's reads and writes."""

import contextlib
from collections.abc import Hashable

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raygate.api.context import authenticate
from raygate.api.edge import is_streamed
from raygate.domain.errors import RaygateError
from raygate.services.isolation import concurrency, costly
from raygate.threads import ANONYMOUS, working_for


class ConcurrencyMiddleware:
    """ASGI middleware that runs each request under its project's concurrency limits."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._limits = concurrency.Limits()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = _RequestInfo(scope, receive)
        limiter = concurrency.RequestLimiter(self._limits, request)
        channel = _Channel(limiter, request, send)
        concurrency.current.set(limiter)
        working_for.set(ANONYMOUS)
        try:
            await self._app(scope, channel.receive if scope["type"] == "http" else receive, channel.send)
        finally:
            limiter.end()


class _RequestInfo:
    """What the limiter needs to know of a request.

    It does not refer to the request's limiter state, since such a cycle would keep the request's memory until garbage
    collection.
    """

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.scope = scope
        self.receive = receive
        self.is_read = scope.get("method") == "GET"

    @property
    def route(self) -> Hashable:
        return self.scope.get("endpoint")

    @property
    def is_costly(self) -> bool:
        return costly.is_costly(self.route)

    async def has_left(self) -> bool:
        # Checking for a disconnect consumes the next message, which must not be a piece of the body.
        return self.is_read and await Request(self.scope, self.receive).is_disconnected()


class _Channel:
    """A request's ASGI `receive` and `send`, each delayed as its project's limits require."""

    def __init__(self, limiter: concurrency.RequestLimiter, request: _RequestInfo, send: Send) -> None:
        self._limiter = limiter
        self._request = request
        self._send = send
        self._received = 0

    async def receive(self) -> Message:
        request = self._request
        if request.is_read:
            return await request.receive()
        message = await self._limiter.wait_for_client(request.receive())
        self._received += len(message.get("body", b""))
        request.is_read = not message.get("more_body")
        if self._received >= concurrency.LARGE and message["type"] == "http.request" and not is_streamed(request.scope):
            await self._limit_large_body()
        return message

    async def send(self, message: Message) -> None:
        await self._limiter.before_write(len(message.get("body") or message.get("text") or ""))
        await self._send(message)
        if message.get("more_body"):
            await self._limiter.before_next_piece()

    async def _limit_large_body(self) -> None:
        """Count a large body that will be parsed whole as costly, and once it has arrived wait for a free slot."""
        if not self._limiter.is_counted and working_for.get() == ANONYMOUS:
            # FastAPI parses a body before it asks who has sent it. The route will refuse a bad token in its own way.
            with contextlib.suppress(RaygateError):
                working_for.set((await authenticate(HTTPConnection(self._request.scope))).project)
        try:
            self._limiter.count_as_costly()
            if self._request.is_read:
                await self._limiter.lock_route()
        except RaygateError as error:
            # FastAPI lets no other error out of reading a body.
            raise HTTPException(error.status, str(error), getattr(error, "headers", None)) from None
