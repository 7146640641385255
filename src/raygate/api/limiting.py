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


class TakingTurns:
    """ASGI middleware that runs each request under its project's concurrency limits."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turns = concurrency.Turns()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asker = _Asker(scope, receive)
        turn = concurrency.Turn(self._turns, asker)
        channel = _Channel(turn, asker, send)
        concurrency.current.set(turn)
        working_for.set(ANONYMOUS)
        try:
            await self._app(scope, channel.receive if scope["type"] == "http" else receive, channel.send)
        finally:
            turn.end()


class _Asker:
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

    def __init__(self, turn: concurrency.Turn, asker: _Asker, send: Send) -> None:
        self._turn = turn
        self._asker = asker
        self._send = send
        self._received = 0

    async def receive(self) -> Message:
        asker = self._asker
        if asker.is_read:
            return await asker.receive()
        message = await self._turn.wait_for_client(asker.receive())
        self._received += len(message.get("body", b""))
        asker.is_read = not message.get("more_body")
        if self._received >= concurrency.LARGE and message["type"] == "http.request" and not is_streamed(asker.scope):
            await self._hold_body()
        return message

    async def send(self, message: Message) -> None:
        await self._turn.before_write(len(message.get("body") or message.get("text") or ""))
        await self._send(message)
        if message.get("more_body"):
            await self._turn.before_next_piece()

    async def _hold_body(self) -> None:
        """Count a large body that will be parsed whole as costly, and once it has arrived wait for a free slot."""
        if not self._turn.is_counted and working_for.get() == ANONYMOUS:
            # FastAPI parses a body before it asks who has sent it. The route will refuse a bad token in its own way.
            with contextlib.suppress(RaygateError):
                working_for.set((await authenticate(HTTPConnection(self._asker.scope))).project)
        try:
            self._turn.count_as_costly()
            if self._asker.is_read:
                await self._turn.take()
        except RaygateError as error:
            # FastAPI lets no other error out of reading a body.
            raise HTTPException(error.status, str(error), getattr(error, "headers", None)) from None
