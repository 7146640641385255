"""Carries wake-ups between replicas, through PostgreSQL's LISTEN and NOTIFY."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

import psycopg

from raygate.domain.names import random_name
from raygate.store.db.signals import Signals, Wakeup

log = logging.getLogger(__name__)

_CHANNEL = "raygate"
_TOPICS_PER_MESSAGE = 50  # A payload must stay under 8000 bytes.
_RECONNECT_PAUSE = 1.0


class Broadcast:
    """Sends this replica's wake-ups to the other replicas, and delivers theirs here.

    It sends after the commit and in batches, because a NOTIFY inside a transaction serialises all commits.
    """

    def __init__(self, parameters: dict[str, Any], signals: Signals) -> None:
        self._parameters = parameters
        self._signals = signals
        self._sender = random_name(12)
        self._unsent: set[str] = set()
        self._wakeup = Wakeup()
        self._broken = False

    def send(self, topics: Iterable[str]) -> None:
        """Queue wake-ups for the other replicas, without waiting for them to be sent."""
        self._unsent.update(topics)
        self._wakeup.ring()

    async def run(self) -> None:
        """Send and receive wake-ups until cancelled, reconnecting after each error of the database."""
        while True:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._receive())
                    tasks.create_task(self._send())
            except* psycopg.Error as errors:
                self._unsent.clear()
                if not self._broken:
                    cause = str(errors.exceptions[0]).partition("\n")[0]
                    log.warning("replicas cannot wake each other, so they react more slowly: %s", cause)
                self._broken = True
            await asyncio.sleep(_RECONNECT_PAUSE)

    async def _connect(self) -> psycopg.AsyncConnection[tuple[object, ...]]:
        return await psycopg.AsyncConnection.connect(autocommit=True, **self._parameters)

    async def _receive(self) -> None:
        async with await self._connect() as connection:
            await connection.execute(f"LISTEN {_CHANNEL}")
            if self._broken:
                log.info("replicas can wake each other again")
                self._broken = False
            async for message in connection.notifies():
                sender, *topics = message.payload.split(" ")
                if sender != self._sender:
                    self._signals.deliver(topics)

    async def _send(self) -> None:
        async with await self._connect() as connection:
            await connection.execute("SET synchronous_commit = off")
            while await self._wakeup.wait():
                while self._unsent:
                    batch = [self._unsent.pop() for _ in range(min(len(self._unsent), _TOPICS_PER_MESSAGE))]
                    await connection.execute("SELECT pg_notify(%s, %s)", (_CHANNEL, " ".join([self._sender, *batch])))
