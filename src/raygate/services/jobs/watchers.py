"""Carries out `stop_if_unwatched`: records the heartbeats of a job's client, and stops the job once they cease."""

import asyncio
import contextlib

from raygate.domain.access.callers import Caller
from raygate.domain.errors import Unavailable
from raygate.domain.jobs.records import Job
from raygate.domain.quantities import format_duration
from raygate.domain.states import Cause
from raygate.services.gateway import Gateway
from raygate.services.jobs import lifecycle
from raygate.store.db.database import Tx
from raygate.store.jobs import jobs, watchers

_BEATS_PER_TIMEOUT = 4


async def record_heartbeat(gateway: Gateway, caller: Caller, job: Job) -> None:
    """Record that a client has asked about the job.

    Only the submitter's requests count, or a colleague could keep the job alive.
    """
    if _timeout_for(caller, job):
        with contextlib.suppress(Unavailable):  # On a full disk, reading goes on.
            await gateway.db.write(watchers.beat, job.seq)


async def keep_heartbeat(gateway: Gateway, caller: Caller, job: Job) -> None:
    """Record heartbeats until cancelled, for a client that only listens, as Ray's tail does."""
    while timeout := _timeout_for(caller, job):
        await record_heartbeat(gateway, caller, job)
        await asyncio.sleep(timeout / _BEATS_PER_TIMEOUT)


def give_up(tx: Tx, seen: watchers.Watched) -> None:
    """Stop an unwatched job, unless it has ended or has had a heartbeat since `seen`."""
    job = jobs.lock(tx, seen.job)
    if watchers.remove(tx, seen) and job and not job.state.ended:
        reason = f"its client has gone: {job.user} did not ask for it for {format_duration(seen.timeout)}"
        lifecycle.interrupt(tx, job.seq, Cause.CLIENT_GONE, reason)


def _timeout_for(caller: Caller, job: Job) -> float | None:
    """Return the job's `stop_if_unwatched` if this caller's requests count as its heartbeat, and None otherwise."""
    counts = job.user == caller.user and job.parent is None and not job.state.ended
    return job.submitted.get("stop_if_unwatched") if counts else None
