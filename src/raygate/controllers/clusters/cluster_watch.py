"""All that is done under one cluster's lease."""

import asyncio
import time

from raygate.controllers.admission.health import Health
from raygate.controllers.attempts.attempts import AttemptReconciler
from raygate.controllers.clusters import leftovers, ray_jobs, utilization
from raygate.controllers.clusters.clusters import ClusterReconciler
from raygate.controllers.runtime.loops import RETRY_PAUSE, log_errors
from raygate.controllers.runtime.pacing import ReplicaPaces
from raygate.controllers.runtime.work_queue import WorkQueue
from raygate.domain.capacity.clusters import Cluster
from raygate.services.gateway import Gateway
from raygate.store.capacity import clusters
from raygate.store.db import signals
from raygate.store.db.database import Tx
from raygate.store.jobs import attempts

RESYNC_INTERVAL = 5.0


class ClusterWatch:
    def __init__(self, gateway: Gateway, health: Health, paces: ReplicaPaces, cluster: Cluster) -> None:
        self._gateway = gateway
        self._paces = paces
        self._cluster = ClusterReconciler(gateway, health, paces, cluster, self._wake_all)
        self._attempts: dict[int, AttemptReconciler] = {}
        """By job."""
        self._tasks = asyncio.TaskGroup()
        self._queue = WorkQueue(self._tasks, "the attempt of job number", self._reconcile)

    async def run(self) -> None:
        """Until the cluster and its row have gone."""
        gateway, cluster = self._gateway, self._cluster
        try:
            async with self._tasks as tasks:
                helpers = (self._listen(), ray_jobs.keep_sweeping(gateway, cluster), leftovers.watch(gateway, cluster))
                running = [tasks.create_task(helper) for helper in helpers]
                running.append(tasks.create_task(utilization.keep_sampling(gateway, cluster, self._paces.sampled_jobs)))
                running.append(tasks.create_task(self._watch_the_resting()))
                await cluster.run()
                for task in running:
                    task.cancel()
        finally:
            await asyncio.gather(*(attempt.close() for attempt in self._attempts.values()))
            await cluster.close()

    async def _listen(self) -> None:
        name, due = self._cluster.cluster.name, 0.0
        with self._gateway.db.signals.listen(signals.attempts_topic(name)) as alarm:
            while True:
                for seq in alarm.take_keys():
                    self._queue.add(int(seq))
                if time.monotonic() >= due:
                    with log_errors(f"reading the attempts on cluster {name}"):
                        await self._resync(name)
                    due = time.monotonic() + RESYNC_INTERVAL
                await alarm.wait(due - time.monotonic())

    async def _watch_the_resting(self) -> None:
        """One list of Ray's jobs stands in for a pass over each attempt that it shows unchanged."""
        cluster = self._cluster
        while True:
            await asyncio.sleep(cluster.poller.until_step() if cluster.poller else RETRY_PAUSE)
            if not any(attempt.is_resting for attempt in self._attempts.values()):
                continue
            listing = {}
            with log_errors(f"listing the jobs of cluster {cluster.name}"):
                listing = await cluster.poller.listing(cluster.jobs) if cluster.poller else {}
            for seq, attempt in self._attempts.items():
                if attempt.is_resting and not attempt.is_as_listed(listing):
                    self._queue.add(seq)

    async def _resync(self, name: str) -> None:
        """Makes up for wake-ups that were lost."""

        def read(tx: Tx) -> tuple[dict[int, bool], clusters.Summary | None]:
            return attempts.told_to_end(tx, name), clusters.summary(tx, name)

        ending, summary = await self._gateway.db.read(read)
        if summary != (self._cluster.cluster.state, self._cluster.cluster.idle_since):
            self._gateway.db.signals.deliver([signals.cluster_topic(name)])
        for seq, is_ending in ending.items():
            if seq not in self._attempts or self._attempts[seq].is_ending != is_ending:
                self._queue.add(seq)

    async def _reconcile(self, seq: int, changed: bool) -> float | None:
        if seq not in self._attempts:
            if (new := await AttemptReconciler.of_job(self._gateway, self._cluster, seq)) is None:
                return None
            self._attempts[seq], changed = new, False
            self._cluster.jobs = len(self._attempts)
        if (pause := await self._attempts[seq].reconcile(changed)) is None:
            await self._attempts.pop(seq).close()
            self._cluster.jobs, self._cluster.job_left_at = len(self._attempts), time.time()
            self._queue.add(seq)  # Its next attempt may be on this cluster already.
        return pause

    def _wake_all(self) -> None:
        for seq in self._attempts:
            self._queue.add(seq)
