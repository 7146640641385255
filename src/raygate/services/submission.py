"""Accepting a job, or saying what would become of it."""

import sys
import time
from dataclasses import dataclass, replace

from raygate.domain.callers import Caller
from raygate.domain.errors import Conflict, Forbidden, Invalid, LimitReached
from raygate.domain.jobs import Job
from raygate.domain.names import random_name
from raygate.domain.placement import Placement, place
from raygate.domain.specs import JobSpec
from raygate.domain.states import Role
from raygate.domain.views import Forecast
from raygate.scheduler.admission import schedule
from raygate.scheduler.quota import never_fits
from raygate.scheduler.snapshot import Waiting
from raygate.services import lifecycle, secrets, snapshots
from raygate.services.gateway import Gateway
from raygate.services.jobs import HIDDEN, find, full_spec
from raygate.services.packages import pin
from raygate.store import audit, jobs, packages, waiting
from raygate.store.database import Tx


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What the request says of itself."""

    request_key: str | None = None
    """A repeat with the same key gets the first job back."""
    traceparent: str | None = None


@dataclass(frozen=True, kw_only=True)
class Draft:
    spec: JobSpec
    owner: str
    packages: dict[str, str] | None = None
    """Keys by name, if they are settled already."""


async def submit(gateway: Gateway, caller: Caller, spec: JobSpec, origin: Origin) -> Job:
    caller.require(Role.MEMBER, "submit jobs")
    return await gateway.db.write(enqueue, gateway, caller, Draft(spec=spec, owner=caller.project), origin)


async def rerun(gateway: Gateway, caller: Caller, job_id: str, new_id: str | None, origin: Origin) -> Job:
    """A new job with the same spec and the same code."""
    caller.require(Role.MEMBER, "submit jobs")

    def store(tx: Tx) -> Job:
        job = find(tx, caller, job_id)
        if job.sealed and job.user != caller.user:
            raise Forbidden(f"job {job.id} has environment variables that only {job.user} may use again")
        spec = full_spec(gateway, job).model_copy(update={"id": new_id})
        return enqueue(tx, gateway, caller, Draft(spec=spec, owner=job.owner, packages=job.packages), origin)

    return await gateway.db.write(store)


def enqueue(tx: Tx, gateway: Gateway, caller: Caller, draft: Draft, origin: Origin) -> Job:
    if first := _repeated(tx, caller, origin):
        return first
    placement = _check(tx, gateway, caller, draft)
    spec, variables = draft.spec, draft.spec.env_vars
    pinned = pin(tx, draft.owner, spec.runtime_env) if draft.packages is None else draft.packages
    stored = spec.with_env_vars(dict.fromkeys(variables, HIDDEN)).model_copy(update={"queue": placement.queue})
    job = jobs.add(
        tx,
        project=caller.project,
        id=spec.id or f"job-{random_name(10)}",
        user=caller.user,
        owner=draft.owner,
        command=spec.command,
        submitted=stored.model_dump(mode="json", exclude_unset=True, exclude={"id"}),
        sealed=gateway.vault.seal(variables) if variables else None,
        packages=pinned,
        traceparent=origin.traceparent,
        request_key=origin.request_key,
        queue=placement.queue,
        priority=placement.priority,
        lane=snapshots.lane_key(caller.project, draft.owner, caller.user, placement, spec),
    )
    if job is None:
        if first := _repeated(tx, caller, origin):
            return first
        raise Conflict(f"a job with the id {spec.id} exists already; choose another id, or remove that job")
    packages.hold(tx, lifecycle.package_holder(job.seq), pinned.values())
    audit.record(tx, caller, "job.submit", job.id)
    return job


async def forecast(gateway: Gateway, caller: Caller, spec: JobSpec) -> Forecast:
    caller.require(Role.MEMBER, "submit jobs")

    def look(tx: Tx) -> Forecast:
        placement = _check(tx, gateway, caller, Draft(spec=spec, owner=caller.project))
        if spec.id and jobs.by_id(tx, caller.project, spec.id):
            raise Conflict(f"a job with the id {spec.id} exists already; choose another id, or remove that job")
        now = time.time()
        snapshot = snapshots.SnapshotReader(gateway.config).read(tx, now)
        lane = snapshots.make_lane("forecast", caller.user, placement, [Waiting(sys.maxsize, now)])
        plan = schedule(replace(snapshot, lanes=[*snapshot.lanes, lane]), now)
        admitted = next((admission.flavor for admission in plan.admissions if admission.lane == lane.key), None)
        flavor = admitted or next(iter(placement.options))
        return Forecast(
            queue=placement.queue,
            profile=placement.profile,
            priority=placement.priority,
            flavor=flavor,
            charge=placement.options[flavor].charge,
            starts_now=admitted is not None,
            reason="" if admitted else plan.reasons.get(lane.key, "other jobs are ahead of it"),
        )

    return await gateway.db.read(look)


def _repeated(tx: Tx, caller: Caller, origin: Origin) -> Job | None:
    return jobs.by_request(tx, caller.project, origin.request_key) if origin.request_key else None


def _check(tx: Tx, gateway: Gateway, caller: Caller, draft: Draft) -> Placement:
    config = gateway.config
    placement = place(config, draft.spec, caller.project, draft.owner)
    charges = {flavor: option.charge for flavor, option in placement.options.items()}
    if why := never_fits(config.queues, placement.queue, charges):
        raise Invalid(f"the job could never run: {why}")
    secrets.sealed_for(tx, gateway, draft.owner, draft.spec.secrets)
    most = config.queues[placement.queue].max_waiting_per_user
    if most is not None and waiting.count_of_user(tx, placement.queue, caller.user) >= most:
        raise LimitReached(
            f"queue {placement.queue} lets each user have {most} waiting jobs; wait for one to start, or stop one"
        )
    return placement
