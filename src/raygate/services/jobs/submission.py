"""Accepts jobs into a queue, and forecasts whether one would start."""

import sys
import time
from dataclasses import dataclass, replace
from typing import Any

from raygate.domain.callers import Caller
from raygate.domain.capacity.placement import Placement, check_image, find_project, place
from raygate.domain.environments.dependencies import check_dependencies
from raygate.domain.errors import Conflict, Forbidden, Invalid, LimitReached, NotFound
from raygate.domain.jobs.launch_size import AT_SUBMIT, check_launch_size
from raygate.domain.jobs.records import Job
from raygate.domain.jobs.specs import JobSpec
from raygate.domain.names import random_name
from raygate.domain.programs import ProgramName
from raygate.domain.states import Role
from raygate.domain.views import Forecast
from raygate.scheduler.quota import never_fits
from raygate.scheduler.snapshot import User, Waiting
from raygate.services.access import secrets
from raygate.services.capacity import snapshots
from raygate.services.environments.environments import hold_until_built, pins_to_repeat
from raygate.services.environments.packages import pin
from raygate.services.gateway import Gateway
from raygate.services.inspecting import holds
from raygate.services.jobs import lifecycle
from raygate.services.jobs.jobs import HIDDEN, find, full_spec
from raygate.services.notices.outbox import check_channels
from raygate.services.usage.holds import held_projects
from raygate.store import audit, environments, job_values, jobs, outages, packages, programs, waiting
from raygate.store.database import Tx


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


async def submit(gateway: Gateway, caller: Caller, spec: JobSpec, origin: Origin) -> Job:
    caller.require(Role.MEMBER, "submit jobs")
    return await gateway.db.write(enqueue, gateway, caller, Draft(spec=spec, owner=caller.project), origin)


async def rerun(
    gateway: Gateway, caller: Caller, job_id: str, new_id: str | None, origin: Origin, *, exact: bool = False
) -> Job:
    """A new job with the same spec and the same code, and if `exact` with the same packages."""
    caller.require(Role.MEMBER, "submit jobs")

    def store(tx: Tx) -> Job:
        job = find(tx, caller, job_id)
        if job.sealed and not job.program and job.user != caller.user:
            raise Forbidden(f"job {job.id} has environment variables that only {job.user} may use again")
        spec = full_spec(gateway, job).model_copy(update={"id": new_id, "arguments": job_values.arguments(tx, job.seq)})
        pins = pins_to_repeat(tx, job) if exact else None
        draft = Draft(spec=spec, owner=job.owner, packages=job.packages, program=job.program, pins=pins)
        return enqueue(tx, gateway, caller, draft, origin)

    return await gateway.db.write(store)


def enqueue(tx: Tx, gateway: Gateway, caller: Caller, draft: Draft, origin: Origin) -> Job:
    if first := _earlier_submit(tx, caller, origin):
        return first
    placement, most = _check(tx, gateway, caller, draft)
    if most is not None:
        waiting.lock_user(tx, placement.queue, _user(caller))
        if first := _earlier_submit(
            tx, caller, origin
        ):  # The submit that held the lock may have been this same request.
            return first
        _check_waiting_limit(tx, caller, placement.queue, most)
    spec = draft.spec
    pinned = pin(tx, draft.owner, spec.runtime_env) if draft.packages is None else draft.packages
    submitted, sealed = stored_form(gateway, spec)
    job = jobs.add(
        tx,
        project=caller.project,
        id=spec.id or f"job-{random_name(10)}",
        user=caller.user,
        owner=draft.owner,
        program=draft.program,
        command=spec.command if draft.owner == caller.project else draft.program,
        submitted=submitted | {"queue": placement.queue},
        sealed=sealed,
        packages=pinned,
        traceparent=origin.traceparent,
        request_key=origin.request_key,
        queue=placement.queue,
        priority=placement.priority,
        lane=snapshots.lane_key(caller.project, draft.owner, caller.user, placement, spec),
    )
    if job is None:
        if first := _earlier_submit(tx, caller, origin):
            return first
        raise Conflict(f"a job with the id {spec.id} exists already; choose another id, or remove that job")
    packages.add_references(tx, lifecycle.package_referrer(job.seq), pinned.values())
    if spec.arguments:
        job_values.set_arguments(tx, job.seq, spec.arguments)
    if draft.pins:
        environments.set_pins(tx, job.seq, draft.pins)
    audit.record(tx, caller, "job.submit", job.id)
    return hold_until_built(tx, gateway, job, placement)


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
        placement, most = _check(tx, gateway, caller, Draft(spec=spec, owner=caller.project))
        if most is not None:
            _check_waiting_limit(tx, caller, placement.queue, most)
        if spec.id and jobs.by_id(tx, caller.project, spec.id):
            raise Conflict(f"a job with the id {spec.id} exists already; choose another id, or remove that job")
        now = time.time()
        snapshot = snapshots.SnapshotReader(gateway.config).read(tx, now)
        usable, outage = snapshots.without_outages(gateway.config, placement, outages.every(tx))
        if hold := held_projects(tx, gateway.config, now).get(caller.project):
            usable, outage = None, hold
        lane = snapshots.make_lane("forecast", _user(caller), usable or placement, [Waiting(sys.maxsize, now)])
        decisions = snapshots.decide(tx, replace(snapshot, lanes=[*snapshot.lanes, lane] if usable else []), now)
        admitted = next((admission.flavor for admission in decisions.admissions if admission.lane == lane.key), None)
        flavor = admitted or next(iter(placement.options))
        return Forecast(
            queue=placement.queue,
            profile=placement.profile,
            priority=placement.priority,
            flavor=flavor,
            charge=placement.options[flavor].charge,
            starts_now=admitted is not None,
            reason="" if admitted else decisions.reasons.get(lane.key, outage or "other jobs are ahead of it"),
        )

    return await gateway.db.read(read)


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


def _check(tx: Tx, gateway: Gateway, caller: Caller, draft: Draft) -> tuple[Placement, int | None]:
    """Validate a draft. Returns its placement, and the queue's limit on one user's waiting jobs."""
    config = gateway.config
    if draft.owner == caller.project:
        check_needs(tx, gateway, draft.owner, draft.spec, caller.user)
    else:
        _check_shared(tx, gateway, caller, draft)
    check_launch_size(draft.spec.runtime_env, draft.spec.metadata, AT_SUBMIT)
    check_channels(tx, caller.project, draft.spec.notify)
    holds.check(config, draft.spec)
    placement = place(config, draft.spec, caller.project, draft.owner)
    charges = {flavor: option.charge for flavor, option in placement.options.items()}
    if why := never_fits(config.queues, placement.queue, charges):
        raise Invalid(f"the job could never run: {why}")
    return placement, config.queues[placement.queue].max_waiting_per_user


def _check_waiting_limit(tx: Tx, caller: Caller, queue: str, most: int) -> None:
    if waiting.count_of_user(tx, queue, _user(caller)) >= most:
        raise LimitReached(f"queue {queue} lets each user have {most} waiting jobs; wait for one to start, or stop one")
