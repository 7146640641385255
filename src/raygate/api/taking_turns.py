"""Ties each request's reads and writes to its project's turns."""

import contextlib
from collections.abc import Hashable

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raygate.api.context import authenticate
from raygate.api.edge import is_streamed
from raygate.domain.errors import RaygateError
from raygate.services import turns
from raygate.threads import ANONYMOUS, working_for


class TakingTurns:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turns = turns.Turns()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asker = _Asker(self._turns, scope, receive, send)
        turns.current.set(asker.turn)
        working_for.set(ANONYMOUS)
        try:
            await self._app(scope, asker.receive if scope["type"] == "http" else receive, asker.send)
        finally:
            asker.turn.end()


class _Asker:
    def __init__(self, everyone: turns.Turns, scope: Scope, receive: Receive, send: Send) -> None:
        self.turn = turns.Turn(everyone, self)
        self._scope = scope
        self._receive = receive
        self._send = send
        self._received = 0
        self._is_read = False

    @property
    def route(self) -> Hashable:
        return self._scope.get("endpoint")

    @property
    def is_costly(self) -> bool:
        return self.route in self._scope["app"].state.costly_routes

    async def has_left(self) -> bool:
        # Asking takes the next message, which must not be a piece of the body.
        may_ask = self._is_read or self._scope["method"] == "GET"
        return may_ask and await Request(self._scope, self._receive).is_disconnected()

    async def receive(self) -> Message:
        if self._is_read or self._scope["method"] == "GET":
            return await self._receive()
        message = await self.turn.wait_for_client(self._receive())
        self._received += len(message.get("body", b""))
        self._is_read = not message.get("more_body")
        if self._received >= turns.LARGE and message["type"] == "http.request" and not is_streamed(self._scope):
            await self._hold_body()
        return message

    async def send(self, message: Message) -> None:
        await self.turn.before_write(len(message.get("body") or message.get("text") or ""))
        await self._send(message)
        if message.get("more_body"):
            await self.turn.before_next_piece()

    async def _hold_body(self) -> None:
        """A body that is parsed whole counts as costly while it comes, and is parsed only in its project's turn."""
        if not self.turn.is_counted and working_for.get() == ANONYMOUS:
            # FastAPI parses a body before it asks who has sent it. The route will refuse a bad token in its own way.
            with contextlib.suppress(RaygateError):
                working_for.set((await authenticate(HTTPConnection(self._scope))).project)
        try:
            self.turn.count_as_costly()
            if self._is_read:
                await self.turn.take()
        except RaygateError as error:
            # FastAPI lets no other error out of reading a body.
            raise HTTPException(error.status, str(error), getattr(error, "headers", None)) from None
