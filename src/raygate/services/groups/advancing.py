"""Moving groups and held jobs on. Each call is one short transaction, and marks its job due again if more is left."""

import contextlib
import time
from dataclasses import asdict, replace

from raygate.domain.errors import Invalid
from raygate.domain.groups import groups
from raygate.domain.groups.dependencies import judge
from raygate.domain.groups.groups import Tally
from raygate.domain.jobs.records import Job
from raygate.domain.jobs.transitions import Transition
from raygate.domain.states import Cause, JobState
from raygate.services.capacity.snapshots import place_job
from raygate.services.environments.environments import hold_until_built
from raygate.services.gateway import Gateway
from raygate.services.jobs import lifecycle
from raygate.store.db import signals
from raygate.store.db.database import Tx
from raygate.store.jobs import dependencies, due_jobs, jobs, members

MOST_WAITING = 100
"""Of one array's members in the queue: enough for two passes of admission."""
_BATCH = 25
"""Members that one transaction changes one by one."""
_BULK = 500
"""Members that it reads, counts or copies together."""


def advance(tx: Tx, gateway: Gateway, seq: int) -> Job | None:
    """Act on what has happened to a job's dependencies and members. Returns the job as it then is."""
    job = jobs.lock(tx, seq)
    ended = due_jobs.take(tx, seq, _BULK + 1)
    if job is None:
        if lifecycle.remove_members(tx, seq):
            due_jobs.add(tx, seq)
        return None
    if job.held and job.state is JobState.QUEUED:
        job = _decide_held(tx, gateway, job)
    return _advance_group(tx, gateway, job, ended) if job.kind and not job.state.ended else job


def reconsider(tx: Tx, gateway: Gateway, job: Job) -> None:
    """Move on a job that a user no longer holds. An array's member takes its turn again, so that the cap holds."""
    if job.parent is None or job.array_index is None:
        advance(tx, gateway, job.seq)
    elif array := jobs.lock(tx, job.parent):
        tally, position = Tally.of(array), groups.position_in(groups.indices_of(array), job.array_index) or 0
        jobs.change(tx, array, Transition.UPDATED, tally=asdict(replace(tally, released=min(tally.released, position))))
        due_jobs.add(tx, array.seq)


def _decide_held(tx: Tx, gateway: Gateway, job: Job) -> Job:
    group = jobs.get(tx, job.parent) if job.parent else None
    if group and (group.held or group.state is JobState.STOPPING):
        return job
    action, reason = judge(dependencies.of_job(tx, job.seq))
    if action == "wait":
        return job if reason == job.reason else jobs.change(tx, job, Transition.UPDATED, reason=reason)
    if action == "skip" and job.kind:
        return jobs.change(
            tx, job, Transition.INTERRUPTED, reason=reason, tally=groups.told_to_stop(job, Cause.SKIPPED)
        )
    if action == "skip":
        return lifecycle.end_without_attempt(tx, job, Transition.STOPPED, cause=Cause.SKIPPED, reason=reason)
    return _release(tx, gateway, job)


def _release(tx: Tx, gateway: Gateway, job: Job) -> Job:
    if job.held_by:
        return job
    # Its time in the queue counts from now.
    reason = job.reason and "it is no longer held back"
    job = jobs.change(
        tx, job, Transition.UPDATED, held=None, not_before=max(job.not_before, time.time()), reason=reason
    )
    if job.kind == "pipeline":
        due_jobs.add_ready_steps(tx, job.seq)
    return job if job.kind else _enter_queue(tx, gateway, [job])[0]


def _enter_queue(tx: Tx, gateway: Gateway, alike: list[Job]) -> list[Job]:
    tx.notify(signals.ADMISSION)
    first = alike[0]
    with contextlib.suppress(Invalid):  # The configuration has changed, and their lane will say so.
        placement = place_job(tx, gateway.config, first)
        return [hold_until_built(tx, gateway, job, placement) for job in alike]
    return alike


def _advance_group(tx: Tx, gateway: Gateway, group: Job, ended: list[int]) -> Job:
    tally, counted = Tally.of(group), members.by_number(tx, ended)
    members.record_ends(tx, group.seq, tally.ended, counted)
    tally, unended = tally.counting(counted), members.count_unended(tx, group.seq)
    tally, is_stopping = replace(tally, running=unended.running), group.state is JobState.STOPPING
    if tally.copied is not None:  # Even if it is stopping, so that a later rerun finds all that had succeeded.
        tally = _copy_kept(tx, group, tally)
    elif is_stopping:
        _stop_members(tx, group, groups.stop_cause(tally))
    elif group.kind == "array" and not group.held:
        tally = _release_members(tx, gateway, group, tally, unended)

    if group.state is JobState.QUEUED and (unended.running or any(member.started_at for member in counted)):
        group = jobs.change(tx, group, Transition.STARTED, reason="", started_at=time.time())
    # In this order: a member that has ended since the marks were taken has left a new one.
    if not any(unended) and (is_stopping or tally.ended == tally.size) and not due_jobs.is_due(tx, group.seq):
        tally = tally.counting_unmade()
        transition, changes = groups.ending(group, tally)
        changes |= {"tally": asdict(tally), "progress": tally.progress()}
        return lifecycle.end_without_attempt(tx, group, transition, **changes)
    if asdict(tally) == group.tally:
        return group
    return jobs.change(tx, group, Transition.UPDATED, tally=asdict(tally), progress=tally.progress())


def _stop_members(tx: Tx, group: Job, cause: Cause) -> None:
    for seq in (batch := members.to_stop(tx, group.seq, _BATCH)):
        lifecycle.interrupt(tx, seq, cause, group.reason)
    if len(batch) == _BATCH:
        due_jobs.add(tx, group.seq)


def _copy_kept(tx: Tx, array: Job, tally: Tally) -> Tally:
    start = tally.copied or 0
    members.keep(tx, array, dependencies.kept_from(tx, array.seq), groups.indices_of(array)[start : start + _BULK])
    due_jobs.add(tx, array.seq)
    return replace(tally, copied=start + _BULK if start + _BULK < tally.size else None)


def _release_members(tx: Tx, gateway: Gateway, array: Job, tally: Tally, unended: members.Unended) -> Tally:
    """Put the next members in the queue, as far as the array's cap and its share of the queue allow."""
    under_cap = (groups.cap_of(array) or tally.size) - unended.queued - unended.running
    room = min(under_cap, MOST_WAITING - unended.queued)
    upcoming = groups.indices_of(array)[tally.released : tally.released + _BULK]
    if room <= 0 or not upcoming:
        return tally
    existing = members.by_index(tx, array.seq, upcoming)
    ready = {index for index, each in existing.items() if each.held and not (each.held_by or each.state.ended)}
    waiting = [index for index in upcoming if index not in existing or index in ready]
    chosen = waiting[: min(room, _BATCH)]
    for index in existing.keys() & chosen:
        if (member := jobs.lock(tx, existing[index].seq)) and not member.state.ended:
            _release(tx, gateway, member)
    if made := members.make(tx, array, [index for index in chosen if index not in existing]):
        _enter_queue(tx, gateway, made)
    passed = upcoming.index(waiting[len(chosen)]) if len(chosen) < len(waiting) else len(upcoming)
    if len(chosen) < room and tally.released + passed < tally.size:
        due_jobs.add(tx, array.seq)
    return replace(tally, released=tally.released + passed)
