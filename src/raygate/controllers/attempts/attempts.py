"""Reconciles one attempt: observes, asks `decide`, stores its transition and carries out its effect.

It can be dropped at any line and made again from what is stored.
"""

import time
from dataclasses import replace
from typing import Self

from raygate.controllers.attempts.effects import Effects
from raygate.controllers.clusters.clusters import ClusterReconciler
from raygate.controllers.clusters.poller import STEP, Pause
from raygate.controllers.runtime.loops import RETRY_PAUSE
from raygate.domain.errors import Unavailable
from raygate.domain.jobs.decisions import decide
from raygate.domain.jobs.observation import Findings, Observation
from raygate.domain.jobs.records import Attempt, Job
from raygate.rayclient.client import RayJob
from raygate.rayclient.errors import RayUnreachable
from raygate.services.gateway import Gateway
from raygate.services.jobs import lifecycle
from raygate.store.db.database import Tx
from raygate.store.jobs import attempts, jobs

LONGEST_REST = 5 * STEP
"""Seconds between passes over a job that just runs. A change in Ray's record of it brings one sooner."""


class AttemptReconciler:
    def __init__(self, gateway: Gateway, cluster: ClusterReconciler, job: Job, attempt: Attempt) -> None:
        self._gateway = gateway
        self._cluster = cluster
        self._job = job
        self._attempt = attempt
        self._effects = Effects(gateway, cluster)
        self._began = time.time()
        self._pause = Pause(0)
        self.is_resting = False

    @classmethod
    async def of_job(cls, gateway: Gateway, cluster: ClusterReconciler, seq: int) -> Self | None:
        """None unless the job has a live attempt on that cluster."""
        job, attempt = await gateway.db.read(_read, seq)
        return cls(gateway, cluster, job, attempt) if job and attempt and attempt.cluster == cluster.name else None

    @property
    def is_ending(self) -> bool:
        return self._attempt.ending is not None

    async def reconcile(self, changed: bool) -> float | None:
        """One pass. Returns the seconds until the next, or None once the attempt has ended."""
        self.is_resting = False
        try:
            if changed:
                job, attempt = await self._gateway.db.read(_read, self._job.seq)
                if job is None or attempt is None or attempt.id != self._attempt.id:
                    return None
                self._job, self._attempt = job, attempt
            found = await self._pass()
        except lifecycle.AttemptOver:
            return None
        except Unavailable:
            self._began = time.time()  # An outage of the gateway's storage is not held against the job.
            raise
        if self._attempt.ended_at is not None:
            return None
        self._pause = self._next_pause(found)
        self.is_resting = self._may_rest(found)
        # Whole steps, since a list that was fetched between two would be stale at the next.
        return self._pause.seconds + (LONGEST_REST - STEP if self.is_resting else 0)

    def is_as_listed(self, listing: dict[str, RayJob]) -> bool:
        """Of a resting attempt: whether Ray's list shows it as its last pass saw it."""
        return listing.get(self._attempt.submission_id) == self._effects.last_seen

    async def close(self) -> None:
        await self._effects.close()

    async def _pass(self) -> Findings:
        gateway, found = self._gateway, Findings()
        while self._attempt.ended_at is None:
            seen = self._observe(found)
            decision = decide(self._job, self._attempt, seen, time.time())
            if decision.transition:
                try:
                    stored = await gateway.db.write(lifecycle.advance, gateway, self._attempt, seen)
                except lifecycle.MissingSecret as refusal:
                    found = replace(found, refusal=refusal.outcome)
                    continue
                self._job, self._attempt, decision = stored
            if decision.effect is None:
                if decision.transition is None:
                    break
                continue
            try:
                more = await self._effects.carry_out(decision.effect, self._job, self._attempt, found, self._pause)
            except RayUnreachable as error:
                await self._cluster.verify()
                more = replace(found, trouble=f"cluster {self._attempt.cluster} is not answering: {error}")
            if more is None:
                break
            found = more
        return found

    def _observe(self, found: Findings) -> Observation:
        cluster, profile = self._cluster, self._cluster.profile
        return Observation(
            cluster=cluster.cluster,
            ready=cluster.poller is not None,
            gone=cluster.gone,
            owned=cluster.owned,
            # An attempt that was admitted since then shows that the outage may be over.
            outage=cluster.outage_at > self._began,
            waiting_since=max(self._began, cluster.held_until),
            start_timeout=profile.start_timeout,
            stop_grace=profile.grace_for(self._job.spec.stop_grace),
            found=found,
        )

    def _next_pause(self, found: Findings) -> Pause:
        if found.building:
            return Pause(0)  # That pass has waited for the build already.
        if (poller := self._cluster.poller) and self._attempt.accepted_at and not found.trouble:
            age = time.time() - self._job.changed_at
            return poller.pause(age, self._cluster.jobs, started=self._attempt.started_at is not None)
        return Pause(RETRY_PAUSE)

    def _may_rest(self, found: Findings) -> bool:
        """Whether it just runs, on a cluster whose list of jobs will show when that changes."""
        poller, report, attempt = self._cluster.poller, found.report, self._attempt
        if not (self._pause.in_step and poller and poller.listing_pays(self._cluster.jobs)):
            return False
        if not (report and attempt.started_at) or report.verdict or report.waits or attempt.ending:
            return False
        limit = self._job.spec.timeout
        return not limit or attempt.started_at + limit > time.time() + LONGEST_REST


def _read(tx: Tx, seq: int) -> tuple[Job | None, Attempt | None]:
    return jobs.get(tx, seq), attempts.live_of_job(tx, seq)
