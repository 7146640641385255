"""What a schedule does when its time has come.

A tick is recorded in the transaction that moves the schedule on to its next time, and its job is stored in the one
that marks it as submitted. Both hold the schedule's lock. So no crash or second replica can lose or repeat one.
"""

import time
from datetime import UTC, datetime

from raygate.domain.callers import Caller
from raygate.domain.errors import RaygateError, Unavailable
from raygate.domain.jobs.records import Job
from raygate.domain.jobs.specs import JobSpec
from raygate.domain.names import random_name
from raygate.domain.schedules.cron import Cron
from raygate.domain.schedules.records import Schedule, Tick, TickOutcome
from raygate.domain.states import Cause, Role
from raygate.services.access.membership import has_access
from raygate.services.clock import moment
from raygate.services.gateway import Gateway
from raygate.services.jobs import lifecycle, submission
from raygate.services.jobs.submission import Draft, Origin
from raygate.store import jobs, schedules
from raygate.store.database import Tx

_MOST_MISSED = 100
"""After downtime, only so many of the missed ticks get a line of their own in the history."""


async def fire(gateway: Gateway, project: str, name: str) -> None:
    """Record the schedule's ticks that are due, and submit the job of the one that waits, if it may run."""
    if not await gateway.db.write(record_ticks, gateway, project, name):
        return
    try:
        await gateway.db.write(submit_tick, gateway, project, name)
    except Unavailable:
        raise
    except RaygateError as refusal:
        await gateway.db.write(refuse_tick, project, name, str(refusal))


def record_ticks(tx: Tx, gateway: Gateway, project: str, name: str) -> bool:
    """Returns whether a tick now waits."""
    schedule, now = schedules.lock(tx, project, name), time.time()
    if schedule is None or schedule.paused:
        return False
    if lost := lost_access(tx, gateway, schedule):
        pause(tx, schedule, lost)
        return False
    if schedule.next_at is not None and schedule.next_at <= now:
        cron = Cron(schedule.cron, schedule.timezone)
        *missed, latest = schedule.next_at, *cron.latest_between(schedule.next_at, now, _MOST_MISSED)
        _record_missed(tx, schedule, missed)
        _record_latest(tx, schedule, latest)
        schedules.change(tx, schedule, next_at=next(cron.after(now), None))
        schedules.trim_history(tx, schedule)
    return schedules.waiting_tick(tx, schedule) is not None


def submit_tick(tx: Tx, gateway: Gateway, project: str, name: str) -> None:
    schedule = schedules.lock(tx, project, name)
    if schedule and (tick := schedules.waiting_tick(tx, schedule)) and not unended_job(tx, schedule):
        submit(tx, gateway, schedule, tick, Origin())


def refuse_tick(tx: Tx, project: str, name: str, reason: str) -> None:
    if (schedule := schedules.lock(tx, project, name)) and (tick := schedules.waiting_tick(tx, schedule)):
        schedules.change_tick(tx, tick, outcome=TickOutcome.REFUSED, reason=reason)


def submit(tx: Tx, gateway: Gateway, schedule: Schedule, tick: Tick, origin: Origin, reason: str = "") -> Job:
    """Queue the tick's job, as the schedule's user."""
    spec = JobSpec.parse(gateway.vault.open(schedules.sealed_job(tx, schedule)))
    notes = {"schedule": schedule.name, "scheduled_at": moment(tick.at).isoformat(timespec="seconds")}
    spec = spec.model_copy(update={"id": _job_id(tx, schedule, tick), "metadata": spec.metadata | notes})
    user = Caller(token_id="", user=schedule.user, project=schedule.project, role=Role.MEMBER)
    draft = Draft(spec=spec, owner=schedule.project, packages=schedule.packages)
    job = submission.enqueue(tx, gateway, user, draft, origin)
    schedules.change_tick(tx, tick, outcome=TickOutcome.SUBMITTED, reason=reason, job=job.seq, job_id=job.id)
    schedules.change(tx, schedule, last_job=job.seq)
    return job


def pause(tx: Tx, schedule: Schedule, reason: str) -> Schedule:
    skip_waiting(tx, schedule, "the schedule was paused while it waited")
    return schedules.change(tx, schedule, paused=reason, next_at=None)


def skip_waiting(tx: Tx, schedule: Schedule, reason: str) -> None:
    if tick := schedules.waiting_tick(tx, schedule):
        schedules.change_tick(tx, tick, outcome=TickOutcome.SKIPPED, reason=reason)


def unended_job(tx: Tx, schedule: Schedule) -> Job | None:
    job = jobs.get(tx, schedule.last_job) if schedule.last_job else None
    return job if job and not job.state.ended else None


def lost_access(tx: Tx, gateway: Gateway, schedule: Schedule) -> str | None:
    """Why the schedule's user may no longer submit its jobs, or None if they may."""
    if has_access(tx, gateway.config, schedule.user, schedule.project):
        return None
    return f"{schedule.user}, who set it, may no longer submit jobs in project {schedule.project}"


def _record_missed(tx: Tx, schedule: Schedule, missed: list[float]) -> None:
    reason = "it was missed while the gateway was down or behind, and only the latest missed tick runs"
    for index, at in enumerate(missed):
        others = index == 0 and len(missed) == _MOST_MISSED
        also = f"; so was any other before {moment(missed[1]):%Y-%m-%d %H:%M:%S} UTC" if others else ""
        schedules.add_tick(tx, schedule, at, TickOutcome.SKIPPED, reason + also)


def _record_latest(tx: Tx, schedule: Schedule, at: float) -> None:
    previous = unended_job(tx, schedule)
    if previous and schedule.overlap == "skip":
        schedules.add_tick(tx, schedule, at, TickOutcome.SKIPPED, f"job {previous.id} had not ended")
        return
    skip_waiting(tx, schedule, "a later tick came while it waited")
    schedules.add_tick(tx, schedule, at, TickOutcome.WAITING, f"for job {previous.id} to end" if previous else "")
    if previous and schedule.overlap == "replace":
        lifecycle.interrupt(tx, previous.seq, Cause.REPLACED, f"replaced by the next job of schedule {schedule.name}")


def _job_id(tx: Tx, schedule: Schedule, tick: Tick) -> str:
    at = datetime.fromtimestamp(tick.at, UTC)
    job_id = f"{schedule.name}-{at:%Y%m%d-%H%M%S}" if at.second else f"{schedule.name}-{at:%Y%m%d-%H%M}"
    return f"{job_id}-{random_name(4)}" if jobs.by_id(tx, schedule.project, job_id) else job_id
