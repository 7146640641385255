"""Gives each cluster and each attempt a task of its own, so that a slow one delays no other."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from raygate.controllers.attempts import AttemptRunner
from raygate.controllers.clusters import ClusterKeeper
from raygate.controllers.health import Health
from raygate.controllers.loops import RETRY_PAUSE, surviving
from raygate.domain.errors import Unavailable
from raygate.domain.states import ClusterState
from raygate.services.gateway import Gateway
from raygate.store import attempts, clusters, signals
from raygate.store.database import Tx


class Fleet:
    def __init__(self, gateway: Gateway, health: Health, tasks: asyncio.TaskGroup) -> None:
        self._health = health
        self._gateway = gateway
        self._tasks = tasks
        self._keepers: dict[str, ClusterKeeper] = {}
        self._runners: dict[int, AttemptRunner] = {}
        self._began: dict[int, float] = {}
        """By attempt: since when its start timeout runs. A runner that crashes does not set it back."""

    async def step(self) -> None:
        live, summaries = await self._gateway.db.read(_read)
        for name, summary in summaries.items():
            if keeper := self._keepers.get(name):
                keeper.notice(*summary)
            elif cluster := await self._gateway.db.read(clusters.get, name):
                keeper = self._keepers[name] = ClusterKeeper(self._gateway, self._health, cluster)
                self._tasks.create_task(self._keep(keeper))
        for attempt_id, seq, cluster_name, ending in live:
            if runner := self._runners.get(attempt_id):
                runner.notice(ending)
            elif keeper := self._keepers.get(cluster_name):
                began = self._began.setdefault(attempt_id, time.time())
                self._runners[attempt_id] = AttemptRunner(self._gateway, keeper, seq, attempt_id, began)
                self._tasks.create_task(self._run(attempt_id, seq))

    async def _keep(self, keeper: ClusterKeeper) -> None:
        await keeper.run()
        del self._keepers[keeper.cluster.name]

    async def _run(self, attempt_id: int, seq: int) -> None:
        with surviving(f"attempt of job number {seq}"):
            try:
                await self._runners[attempt_id].run()
            except Unavailable:
                del self._began[attempt_id]  # An outage of the gateway's storage is not held against the job.
                raise
            del self._runners[attempt_id], self._began[attempt_id]
            return
        # A new runner starts again from what is stored.
        await asyncio.sleep(RETRY_PAUSE)
        del self._runners[attempt_id]
        self._gateway.db.signals.deliver([signals.DISPATCH])


def _read(tx: Tx) -> tuple[Sequence[Any], dict[str, tuple[ClusterState, float | None]]]:
    # Attempts first, so that the cluster of each is among those read after.
    return attempts.live(tx, "id", "job", "cluster", "ending"), clusters.summaries(tx)
