"""The hosting job keeps up the cluster of a project's apps. It only sleeps, and is charged like any other job."""

import contextlib
from typing import Any

from raygate.domain.access.callers import Caller
from raygate.domain.apps.records import AppHost
from raygate.domain.capacity.placement import Placement, place
from raygate.domain.config import Config
from raygate.domain.errors import Invalid
from raygate.domain.jobs.records import Job, Purpose
from raygate.domain.jobs.specs import JobSpec
from raygate.domain.names import random_name
from raygate.domain.states import Cause, JobState, Role
from raygate.features.apps import store
from raygate.services.capacity import snapshots
from raygate.services.gateway import Gateway
from raygate.services.jobs import lifecycle, submission
from raygate.store.capacity import clusters
from raygate.store.db.database import Tx

_COMMAND = "echo This job holds the cluster for Serve apps. It ends when the last app is removed.; sleep 2000000000"


def caller_of(host: AppHost) -> Caller:
    return Caller(token_id="", user=host.user, project=host.project, role=Role.MEMBER)


def spec_for(config: Config, project: str, hosting: dict[str, Any]) -> JobSpec:
    """Return the spec of a hosting job with these settings."""
    spec = JobSpec.parse(hosting | {"command": _COMMAND, "id": f"apps-{random_name(8)}"})
    placement = place(config, spec, project, project)
    backends = (config.backends[option.cluster.backend] for option in placement.options.values())
    if not any(backend.sizes_clusters for backend in backends):
        return spec
    # Naming the profile's own workers makes the cluster a dedicated one, even if the profile shares its clusters.
    workers = config.profiles[placement.profile].workers if spec.cluster.workers is None else spec.cluster.workers
    shape = spec.cluster.model_copy(update={"workers": workers})
    return spec.model_copy(update={"cluster": shape, "profile": placement.profile})


def differ(config: Config, project: str, old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Return whether two hosting settings give different clusters. Spelling out a default does not."""

    def placed(hosting: dict[str, Any]) -> Placement:
        return place(config, spec_for(config, project, hosting), project, project)

    with contextlib.suppress(Invalid):
        return old != new and placed(old) != placed(new)
    return True


def lacks_confinement(tx: Tx, gateway: Gateway, job: Job) -> bool:
    """Return whether a hosting job has an unconfined cluster, or may get one, where a new job's would be confined.

    That happens once the embedded gateway has members, or the back end begins to confine.
    """
    with contextlib.suppress(Invalid):
        placement = snapshots.place_job(tx, gateway.config, job)
        confined = {flavor for flavor, option in placement.options.items() if option.cluster.confinement}
        if job.state is JobState.QUEUED:
            return bool(confined) and gateway.config.embedded
        cluster = clusters.get(tx, job.cluster) if job.cluster else None
        return bool(cluster and cluster.spec.flavor in confined and not cluster.spec.confinement)
    return False


def start(tx: Tx, gateway: Gateway, host: AppHost, hosting: dict[str, Any], grown: dict[str, float]) -> None:
    """Stop the current hosting job, if any, and queue a new one. Raises Invalid if it could never run."""
    stop(tx, host, Cause.REPLACED, "the apps move to another cluster")
    draft = submission.Draft(
        spec=spec_for(gateway.config, host.project, hosting | grown), owner=host.project, purpose=Purpose.HOSTING
    )
    job = submission.enqueue(tx, gateway, caller_of(host), draft, submission.Origin())
    store.change_host(tx, host, hosting_job=job.seq, hosting=hosting, grown=grown, trouble="")


def stop(tx: Tx, host: AppHost, cause: Cause, reason: str) -> None:
    if host.hosting_job is not None:
        lifecycle.interrupt(tx, host.hosting_job, cause, reason)
