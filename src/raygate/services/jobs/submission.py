"""Accepts jobs into a queue, and forecasts whether one would start."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from raygate.domain.callers import Caller
from raygate.domain.capacity.placement import Placement, check_image, find_project, offers
from raygate.domain.environments.dependencies import check_dependencies
from raygate.domain.environments.runtime_env import package_names
from raygate.domain.errors import Conflict, Forbidden, Invalid, LimitReached, NotFound
from raygate.domain.jobs.launch_size import AT_SUBMIT, check_launch_size
from raygate.domain.jobs.records import Job
from raygate.domain.jobs.specs import JobSpec
from raygate.domain.jobs.transitions import Transition
from raygate.domain.jobs.updates import with_overrides
from raygate.domain.names import random_name
from raygate.domain.programs import ProgramName
from raygate.domain.quantities import format_duration
from raygate.domain.states import JobState, Role
from raygate.domain.views import Forecast
from raygate.domain.workflows.arrays import MOST_MEMBERS, choose_indices, too_many
from raygate.domain.workflows.dependencies import Dependency, judge
from raygate.domain.workflows.groups import Tally, label
from raygate.domain.workflows.pipelines import CONDITIONS
from raygate.scheduler.quota import never_fits
from raygate.scheduler.snapshot import User, Waiting
from raygate.services.access import secrets
from raygate.services.capacity import snapshots
from raygate.services.environments.environments import hold_until_built, pins_to_repeat
from raygate.services.environments.packages import pin
from raygate.services.gateway import Gateway
from raygate.services.inspecting import holds
from raygate.services.jobs import lifecycle
from raygate.services.jobs.jobs import HIDDEN, arguments, find
from raygate.services.notices.outbox import check_channels
from raygate.services.storage import storage
from raygate.services.usage.holds import held_projects
from raygate.services.workflows import accepting, advancing
from raygate.services.workflows.accepting import Wanted
from raygate.store import (
    audit,
    dependencies,
    due_jobs,
    environments,
    job_values,
    jobs,
    members,
    outages,
    packages,
    programs,
    waiting,
    watchers,
)
from raygate.store.database import Tx

_PROGRAM_OVERRIDES = {"queue", "priority", "profile", "retries", "timeout", "metadata", "notify", *CONDITIONS}
_PROGRAM_OVERRIDES |= {"stop_if_unwatched"}


class IdTaken(Conflict):
    """The project has a job with the id that a submit asks for."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The idempotency key and the trace context of a request."""

    request_key: str | None = None
    """A repeat with the same key gets the first job back."""
    traceparent: str | None = None


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A job that is about to be queued."""

    spec: JobSpec
    owner: str
    packages: dict[str, str] | None = None
    """Package keys by name. With None, each name stands for its latest upload."""
    program: str | None = None
    pins: list[str] | None = None
    """The exact package versions to install, for an exact rerun."""
    rows: list[str] | None = None
    """In place of the spec's `each`: its rows, as lines of JSON."""
    needs: list[Wanted] | None = None
    """In place of the dependencies that the spec names."""
    keeps: int | None = None
    """The earlier group whose members are kept if they succeeded."""
    columns: dict[str, Any] = field(default_factory=dict)
    """For a rerun: the job that it repeats and, if that was a member, its index and its array's size."""

    def wanted(self) -> list[Wanted]:
        named = [Wanted(job_id, condition, job_id) for job_id, condition in self.spec.dependencies()]
        return named if self.needs is None else self.needs


@dataclass(frozen=True)
class Plan:
    """A draft that has passed its checks."""

    draft: Draft
    placement: Placement
    """Of a pipeline: that of its first step."""
    indices: Sequence[int] = ()
    steps: dict[str, "Plan"] = field(default_factory=dict)

    @property
    def kind(self) -> str | None:
        return "pipeline" if self.steps else "array" if self.indices else None


async def submit(gateway: Gateway, caller: Caller, spec: JobSpec, origin: Origin) -> Job:
    caller.require(Role.MEMBER, "submit jobs")
    return await gateway.db.write(enqueue, gateway, caller, Draft(spec=spec, owner=caller.project), origin)


async def rerun(
    gateway: Gateway,
    caller: Caller,
    job_id: str,
    new_id: str | None,
    origin: Origin,
    *,
    exact: bool = False,
    failed: bool = False,
    resume: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Job:
    """A new job with the same spec and code but for the overrides, and if `exact` with the same packages.

    With `failed`, a group keeps the members that succeeded. With `resume`, the new job gets the old one's storage.
    """
    caller.require(Role.MEMBER, "submit jobs")

    def store(tx: Tx) -> Job:
        if first := _earlier_submit(tx, caller, origin):
            return first
        job = find(tx, caller, job_id)
        if job.sealed and not job.program and job.user != caller.user:
            raise Forbidden(f"job {job.id} has environment variables that only {job.user} may use again")
        if failed:
            _check_something_is_left(tx, job)
        if exact and job.kind:
            raise Invalid(f"each member of {job.id} has packages of its own; rerun a member exactly, or pin them")
        spec = JobSpec.parse(job_values.pipeline(tx, job.seq)) if job.kind == "pipeline" else job.spec
        spec = spec.with_env_vars(gateway.vault.open(job.sealed) if job.sealed else {})
        given = overrides or {}
        _check_overrides(job, given, exact, failed)
        # The client that watched the old job does not watch the new one.
        unwatched = {"stop_if_unwatched": None} if spec.stop_if_unwatched else {}
        spec = spec.model_copy(update={"id": new_id, "arguments": arguments(tx, job)} | unwatched)
        spec = with_overrides(spec, given) if given else spec
        waiters = filter(None, (job.root, job.parent, job.seq))
        needed = {(each.id, each.condition, each.name) for seq in waiters for each in dependencies.of_job(tx, seq)}
        needed = {each for each in needed if each[1] not in given}
        needed |= {(name, condition, name) for name, condition in spec.dependencies() if condition in given}
        stays_member = not (job.kind or spec.array or spec.each or spec.steps)
        draft = Draft(
            spec=spec,
            owner=job.owner,
            packages=pin_packages(tx, job.owner, spec, job.packages),
            program=job.program,
            pins=pins_to_repeat(tx, job) if exact else None,
            rows=members.rows(tx, job.seq) if job.kind and "each" not in given else None,
            needs=list({each[:2]: Wanted(*each) for each in sorted(needed)}.values()),
            keeps=job.seq if failed else None,
            columns={"rerun_of": job.id}
            | ({"array_index": job.array_index, "array_size": job.array_size} if stays_member else {}),
        )
        new = enqueue(tx, gateway, caller, draft, origin)
        storage.hand_on(tx, job, new, resume=resume, failed=failed)
        return new

    return await gateway.db.write(store)


def enqueue(tx: Tx, gateway: Gateway, caller: Caller, draft: Draft, origin: Origin) -> Job:
    if first := _earlier_submit(tx, caller, origin):
        return first
    plan = check(tx, gateway, caller, draft)
    queue = plan.placement.queue
    if (most := gateway.config.queues[queue].max_waiting_per_user) is not None:
        waiting.lock_user(tx, queue, _user(caller))
        # The submit that held the lock may have been this same request.
        if first := _earlier_submit(tx, caller, origin):
            return first
        check_waiting_limit(tx, _user(caller), queue, most)
    spec = draft.spec
    pinned = pin_packages(tx, draft.owner, spec) if draft.packages is None else draft.packages
    job = _add(
        tx,
        gateway,
        caller,
        plan,
        id=spec.id or f"job-{random_name(10)}",
        packages=pinned,
        traceparent=origin.traceparent,
        request_key=origin.request_key,
        held=True if plan.kind or draft.wanted() else None,
        **draft.columns,
    )
    if job is None:
        if first := _earlier_submit(tx, caller, origin):
            return first
        raise _id_taken(spec)
    packages.add_references(tx, lifecycle.package_referrer(job.seq), pinned.values())
    if draft.pins:
        environments.set_pins(tx, job.seq, draft.pins)
    if spec.stop_if_unwatched:
        watchers.add(tx, job.seq, spec.stop_if_unwatched)
    audit.record(tx, caller, "job.submit", job.id)
    if not job.held:
        return hold_until_built(tx, gateway, job, plan.placement)
    accepting.link(tx, job, draft.wanted())
    _add_steps(tx, gateway, caller, job, plan)
    return advancing.advance(tx, gateway, job.seq) or job


def check(tx: Tx, gateway: Gateway, caller: Caller, draft: Draft) -> Plan:
    """Validate a draft, with all its steps. Raises Invalid if any part of it could never run."""
    for wanted in draft.wanted():
        accepting.find_needed(tx, caller.project, wanted)
    if not draft.spec.steps:
        return _plan(tx, gateway, caller, draft)
    steps = {}
    for name, spec in draft.spec.step_specs().items():
        try:
            steps[name] = _plan(tx, gateway, caller, Draft(spec=spec, owner=draft.owner, program=draft.program))
        except Invalid as refusal:
            raise Invalid(f"step {name}: {refusal}") from None
    if (size := sum(len(step.indices) or 1 for step in steps.values())) > MOST_MEMBERS:
        raise Invalid(too_many(f"{size}, with those of its arrays"))
    return Plan(draft, next(iter(steps.values())).placement, steps=steps)


def pin_packages(tx: Tx, owner: str, spec: JobSpec, earlier: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the key for each package name of a job or of a pipeline's steps: the `earlier` one, or else the latest."""
    known = dict(earlier or {})
    pinned: dict[str, str] = {}
    for each in spec.step_specs().values() or [spec]:
        names = package_names(each.runtime_env)
        if not known.keys() >= set(names):
            known = pin(tx, owner, each.runtime_env) | known
        pinned |= {name: known[name] for name in names}
    return pinned


def stored_form(gateway: Gateway, spec: JobSpec) -> tuple[dict[str, Any], str | None]:
    """The spec as JSON with the values of env_vars hidden, and those values encrypted."""
    variables = spec.env_vars
    hidden = spec.with_env_vars(dict.fromkeys(variables, HIDDEN))
    as_json = hidden.model_dump(mode="json", exclude_unset=True, exclude={"id", "arguments"})
    return as_json, gateway.vault.seal(variables) if variables else None


def check_needs(tx: Tx, gateway: Gateway, owner: str, spec: JobSpec, user: str | None = None) -> None:
    """Refuse a spec whose secrets or dependencies its owner does not have. Personal secrets of `user` count too."""
    secrets.sealed_for(tx, gateway, owner, spec.secrets, user)
    check_dependencies(spec.runtime_env, find_project(gateway.config, owner).dependencies)


async def forecast(gateway: Gateway, caller: Caller, spec: JobSpec) -> Forecast:
    caller.require(Role.MEMBER, "submit jobs")

    def read(tx: Tx) -> Forecast:
        plan = check(tx, gateway, caller, Draft(spec=spec, owner=caller.project))
        placement = plan.placement
        if (most := gateway.config.queues[placement.queue].max_waiting_per_user) is not None:
            check_waiting_limit(tx, _user(caller), placement.queue, most)
        if spec.id and jobs.by_id(tx, caller.project, spec.id):
            raise _id_taken(spec)
        needed = ((each, accepting.find_needed(tx, caller.project, each)) for each in plan.draft.wanted())
        held = judge([Dependency(each.name, each.condition, job.id, job.state, job.seq) for each, job in needed]).reason
        now = time.time()
        snapshot = snapshots.SnapshotReader(gateway.config).read(tx, now, [placement.queue])
        usable, outage = snapshots.without_outages(gateway.config, placement, outages.every(tx))
        if hold := held_projects(tx, gateway.config, now).get(caller.project):
            usable, outage = None, hold
        limit = snapshots.limit_of(gateway.config, placement, spec)
        lane = snapshots.make_lane("forecast", _user(caller), usable or placement, [Waiting(sys.maxsize, now)], limit)
        decisions = snapshots.decide(tx, replace(snapshot, lanes=[*snapshot.lanes, lane] if usable else []), now)
        admitted = next((admission.flavor for admission in decisions.admissions if admission.lane == lane.key), None)
        evicted = {eviction.job for eviction in decisions.evictions if not held}
        evicted -= {eviction.job for eviction in snapshots.decide(tx, snapshot, now).evictions} if evicted else set()
        victims = [job for seq in sorted(evicted) if (job := jobs.get(tx, seq))]
        flavor = admitted or next(iter(placement.options))
        return Forecast(
            queue=placement.queue,
            profile=placement.profile,
            priority=placement.priority,
            flavor=flavor,
            charge=placement.options[flavor].charge,
            preempts=[_name_for(caller, job) for job in victims],
            starts_now=admitted is not None and not held,
            reason=held
            if held or admitted
            else decisions.reasons.get(lane.key, outage or "other jobs are ahead of it"),
        )

    return await gateway.db.read(read)


def _name_for(caller: Caller, job: Job) -> str:
    if job.project == caller.project:
        return job.id
    return f"{job.project}/{job.id}" if caller.role_in(job.project) else "a job of another project"


def _user(caller: Caller) -> User:
    return User(caller.project, caller.user)


def _earlier_submit(tx: Tx, caller: Caller, origin: Origin) -> Job | None:
    return jobs.by_request(tx, caller.project, origin.request_key) if origin.request_key else None


def _check_shared(tx: Tx, gateway: Gateway, caller: Caller, draft: Draft) -> None:
    if not draft.program or not programs.get(tx, ProgramName.parse(draft.program), caller.project):
        raise NotFound(f"program {draft.program} is no longer shared with project {caller.project}")
    try:
        check_needs(tx, gateway, draft.owner, draft.spec)
        if draft.spec.image:
            check_image(draft.spec.image, find_project(gateway.config, draft.owner))
    except Invalid:
        # The cause would name the owner's secrets or dependencies.
        raise Invalid(
            f"program {draft.program} needs something that project {draft.owner} no longer has; "
            "its owner will see what, by running it"
        ) from None


def _plan(tx: Tx, gateway: Gateway, caller: Caller, draft: Draft) -> Plan:
    """Validate a job or an array."""
    config = gateway.config
    if draft.owner == caller.project:
        check_needs(tx, gateway, draft.owner, draft.spec, caller.user)
    else:
        _check_shared(tx, gateway, caller, draft)
    check_launch_size(draft.spec.runtime_env, draft.spec.metadata, AT_SUBMIT)
    check_channels(tx, caller.project, draft.spec.notify)
    holds.check(config, draft.spec)
    placement = gateway.placements.of(config, draft.spec, caller.project, draft.owner)
    charges = {flavor: option.charge for flavor, option in placement.options.items()}
    if why := never_fits(config.queues, placement.queue, charges):
        instead = offers(config, draft.spec, caller.project, draft.owner, placement.priority)
        raise Invalid(f"the job could never run: {why}{instead}")
    wanted_grace = draft.spec.stop_grace
    if wanted_grace and (grace := config.profiles[placement.profile].grace_for(wanted_grace)) < wanted_grace:
        raise Invalid(f"stop_grace: profile {placement.profile} allows up to {format_duration(grace)}")
    rows = draft.rows or draft.spec.each
    is_array = rows or draft.spec.array
    return Plan(draft, placement, choose_indices(draft.spec.array, len(rows) if rows else None) if is_array else ())


def _add(tx: Tx, gateway: Gateway, caller: Caller, plan: Plan, **fields: Any) -> Job | None:
    """Store a job, a group without its members, or a step. Returns None if its id or its request key is taken."""
    draft, placement, spec = plan.draft, plan.placement, plan.draft.spec
    if spec.id or "step" in fields:
        accepting.check_ids(tx, caller.project, fields["id"], plan.indices)
    whole, sealed = stored_form(gateway, spec)
    submitted = {key: value for key, value in whole.items() if key not in ("each", "steps")}
    submitted |= {"command": label(spec), "queue": placement.queue}
    if plan.kind:
        tally = Tally(size=len(plan.steps or plan.indices), copied=0 if draft.keeps and plan.indices else None)
        fields |= {"kind": plan.kind, "tally": asdict(tally), "array_size": len(plan.indices) or None}
    leading = next(iter(plan.steps.values()), plan).draft.spec
    job = jobs.add(
        tx,
        project=caller.project,
        user=caller.user,
        owner=draft.owner,
        program=draft.program,
        command=label(spec) if draft.owner == caller.project else draft.program,
        submitted=submitted,
        sealed=sealed,
        queue=placement.queue,
        priority=placement.priority,
        lane=snapshots.lane_key(caller.project, draft.owner, caller.user, placement, leading),
        **fields,
    )
    if job is None:
        return None
    if spec.arguments:
        job_values.set_arguments(tx, job.seq, spec.arguments)
    if plan.steps:
        job_values.set_pipeline(tx, job.seq, whole)
    elif plan.indices:
        members.set_rows(tx, job.seq, draft.rows or [json.dumps(row) for row in spec.each or ()])
        if draft.keeps and (earlier := jobs.get(tx, draft.keeps)):
            dependencies.add(tx, job.seq, [("", dependencies.KEEPS, earlier)])
            due_jobs.add(tx, job.seq)
    return job


def _add_steps(tx: Tx, gateway: Gateway, caller: Caller, pipeline: Job, plan: Plan) -> None:
    earlier = {step.step: step for step in members.steps(tx, plan.draft.keeps)} if plan.draft.keeps else {}
    added: dict[str, Job] = {}
    for name, step in plan.steps.items():
        spec, before = step.draft.spec, earlier.get(name)
        needed = [(other, condition, added[other]) for other, condition in spec.dependencies()]
        waits = [Dependency(other, condition, job.id, JobState.QUEUED, job.seq) for other, condition, job in needed]
        job = _add(
            tx,
            gateway,
            caller,
            replace(step, draft=replace(step.draft, keeps=before.seq)) if before else step,
            id=f"{pipeline.id}_{name}",
            packages={package: pipeline.packages[package] for package in package_names(spec.runtime_env)},
            traceparent=pipeline.traceparent,
            request_key=None,
            parent=pipeline.seq,
            root=pipeline.seq,
            step=name,
            held=True,
            reason=judge(waits).reason or f"waiting for pipeline {pipeline.id} to start",
        )
        if job is None:
            raise accepting.taken_by_another(f"{pipeline.id}_{name}")
        added[name] = job
        dependencies.add(tx, job.seq, needed)
        if before and before.state is JobState.SUCCEEDED and not before.kind:
            job_values.keep_result(tx, before.seq, before.attempts, job.seq)
            reason = f"kept from {before.id}" if before.attempts else before.reason
            lifecycle.end_without_attempt(tx, job, Transition.SUCCEEDED, reason=reason, exit_code=0)


def _check_something_is_left(tx: Tx, group: Job) -> None:
    if group.kind is None:
        raise Invalid(f"job {group.id} is neither an array nor a pipeline, so it can only be run again as a whole")
    if not group.state.ended:
        raise Conflict(f"{group.kind} {group.id} is still {group.state}; wait for it to end, or stop it")
    if group.state is JobState.SUCCEEDED:
        raise Conflict(f"{group.kind} {group.id} has succeeded, so nothing is left to run")
    if jobs.lock(tx, group.root or group.seq) is None:  # So that it is not removed while it is copied.
        raise NotFound(f"Job {group.id} does not exist")


def _check_overrides(job: Job, given: Mapping[str, Any], exact: bool, failed: bool) -> None:
    if job.program and (fixed := sorted(given.keys() - _PROGRAM_OVERRIDES)):
        raise Forbidden(f"a rerun of program {job.program} cannot change {fixed[0]}; use `raygate program run`")
    if failed and given.keys() & {"array", "each", "steps"}:
        raise Invalid("a rerun of what failed has the same members; leave out `array`, `each` and `steps`")
    if job.kind == "array" and "steps" in given:
        raise Invalid("an array cannot be run again as a pipeline")
    if exact and isinstance(env := given.get("runtime_env"), dict) and env.keys() & {"pip", "uv", "conda"}:
        raise Invalid("an exact rerun installs what the job got; give it no other requirements")


def _id_taken(spec: JobSpec) -> IdTaken:
    return IdTaken(f"a job with the id {spec.id} exists already; choose another id, or remove that job")


def check_waiting_limit(tx: Tx, user: User, queue: str, most: int) -> None:
    if waiting.count_of_user(tx, queue, user) >= most:
        raise LimitReached(f"queue {queue} lets each user have {most} waiting jobs; wait for one to start, or stop one")
