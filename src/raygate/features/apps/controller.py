"""Runs each project's Serve apps on a cluster. An ordinary job, the hosting job, keeps that cluster up."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from typing import Any

from raygate.controllers.runtime.loops import RETRY_PAUSE, log_errors, repeat
from raygate.domain.apps.records import AppHost, AppVersion, to_run
from raygate.domain.capacity.clusters import Cluster, ClusterSpec
from raygate.domain.errors import Invalid, RaygateError, Unavailable
from raygate.domain.jobs.records import Purpose
from raygate.domain.masking import mask_text
from raygate.domain.quantities import Resources, format_resources, lacking, total
from raygate.domain.states import Cause, ClusterState, JobState
from raygate.features.apps import events, hosting_jobs, store
from raygate.features.apps.serve_instance import ServeInstance, ServeLocks, ServeStatus
from raygate.features.apps.service import ProjectApps, read
from raygate.rayclient.errors import RayUnreachable
from raygate.services.gateway import Gateway
from raygate.services.jobs import forecasts
from raygate.store.capacity import clusters
from raygate.store.db.database import Tx
from raygate.store.jobs import attempts

log = logging.getLogger(__name__)

_CHANGING_INTERVAL = 0.5
_STEADY_INTERVAL = 2.0
_HOSTING_JOB_BACKOFF = 30.0
_NOT_WORKING = ("UNHEALTHY", "DEPLOY_FAILED")


async def run(gateway: Gateway) -> None:
    """Run a reconciler for each project with apps, each in its own task so that a slow cluster delays no other."""
    reconcilers: dict[str, asyncio.Task[None]] = {}
    locks: ServeLocks = defaultdict(asyncio.Lock)

    async def step() -> None:
        for project in await gateway.db.read(store.projects):
            if project not in reconcilers or reconcilers[project].done():
                reconcilers[project] = tasks.create_task(AppReconciler(gateway, locks, project).run())

    async with asyncio.TaskGroup() as tasks:
        await repeat(gateway, "apps", step, store.TOPIC, every=_STEADY_INTERVAL)


class AppReconciler:
    """Brings one project's hosting job and Serve apps in line with its stored app versions."""

    def __init__(self, gateway: Gateway, locks: ServeLocks, project: str) -> None:
        self._gateway = gateway
        self._locks = locks
        self._project = project
        self._serve: ServeInstance | None = None

    async def run(self) -> None:
        db = self._gateway.db
        try:
            with db.signals.listen(store.TOPIC) as wakeup:
                while True:
                    pause = RETRY_PAUSE
                    with log_errors(f"the apps of project {self._project}"):
                        if (found := await db.read(read, self._project)) is None:
                            return
                        await self._reconcile(found)
                        pause = _STEADY_INTERVAL if _all_running(found) else _CHANGING_INTERVAL
                    await wakeup.wait(pause)
        finally:
            if self._serve:
                await self._serve.close()

    async def _reconcile(self, found: ProjectApps) -> None:
        host, cluster, trouble = found.host, found.cluster, ""
        try:
            if failures := _failed_to_start(found):
                await self._gateway.db.write(_fail_versions, failures)
            elif _needs_hosting_job(found) or _can_release(found):
                await self._gateway.db.write(self._reconcile_hosting_job)
            if host.cluster and host.cluster_spec and not (cluster and cluster.name == host.cluster):
                await self._vacate_cluster(host.cluster, host.cluster_spec)
            elif cluster and not _can_release(found):
                await self._reconcile_serve(found, cluster)
        except RayUnreachable as error:
            trouble = mask_text(f"Serve on cluster {host.cluster} is not answering: {error}", ())
        except RaygateError as error:
            trouble = str(error)
        if trouble != host.trouble:
            await self._change_host(trouble=trouble)

    def _reconcile_hosting_job(self, tx: Tx) -> None:
        """Start or stop the hosting job. The state is read again under the lock, since a deploy may have come."""
        if not (store.lock_host(tx, self._project) and (found := read(tx, self._project))):
            return
        host = found.host
        if _needs_hosting_job(found):
            hosting_jobs.start(tx, self._gateway, host, host.hosting, host.grown)
        elif _can_release(found):
            hosting_jobs.stop(tx, host, Cause.STOPPED, "the project has no app to run")
            if not found.versions and not host.cluster:
                store.remove_host(tx, self._project)
            elif host.hosting_job is not None:
                store.change_host(tx, host, hosting_job=None, grown={})

    async def _reconcile_serve(self, found: ProjectApps, cluster: Cluster) -> None:
        """Send Serve the versions that should run, store what it answers, and grow the cluster if they need it."""
        if found.host.cluster is None:
            await self._change_host(cluster=cluster.name, cluster_spec=cluster.spec)
        versions = to_run(found.versions)
        serve = await self._serve_on(cluster.name, cluster.spec)
        result = await serve.reconcile(self._gateway.vault.open(cluster.sealed), versions, found.host.options)
        for name, app in result.observed.items():
            # While Serve builds a new version, and if that fails, it lists no deployments. The old replicas go on.
            if not app["deployments"] and name in found.observed:
                app["serving"] = found.observed[name]["serving"]
        new = [version for version in versions if not version.proven]
        if result.refused or result.observed != found.host.observed or any(not version.accepted for version in new):
            await self._gateway.db.write(self._record, versions, result)
        if deploying := [version for version in versions if _status(result, version) == "DEPLOYING"]:
            await self._grow_cluster(found, deploying, result.demands)

    def _record(self, tx: Tx, versions: list[AppVersion], result: ServeStatus) -> None:
        """Store Serve's status. Mark new versions as proven or failed, and drop those that a proven one replaces."""
        if (host := store.lock_host(tx, self._project)) is None:
            return
        if result.refused:
            _fail_versions(tx, result.refused)
            return
        store.change_host(tx, host, observed=result.observed)
        stored = store.versions(tx, self._project)
        for version in (version for version in versions if version in stored):
            _report_status(tx, version, host.observed.get(version.name, {}), result.observed.get(version.name, {}))
        for version in (version for version in versions if version in stored and not version.proven):
            status = _status(result, version)
            store.change_version(tx, version.id, accepted=True, proven=status == "RUNNING")
            if status == "DEPLOY_FAILED":
                _fail_versions(tx, {version.id: result.observed[version.name]["message"] or "Serve gave no reason"})
            for earlier in stored if status == "RUNNING" else ():
                if earlier.name == version.name and earlier.id < version.id:
                    store.remove_version(tx, earlier)

    async def _grow_cluster(
        self, found: ProjectApps, deploying: list[AppVersion], demands: dict[int, Resources]
    ) -> None:
        """Move the apps to a larger cluster if they need more CPUs or GPUs than the hosting job has.

        This cannot be done at the deploy: only Serve knows what an app needs, once it has imported it.
        """
        gateway, host, demand = self._gateway, found.host, total(demands.values())
        attempt = await gateway.db.read(attempts.live_of_job, host.hosting_job) if host.hosting_job else None
        has = attempt.charge if attempt else demand
        # A dedicated cluster's charge may include containers that run no replica.
        if attempt and (cluster := await gateway.db.read(clusters.get, attempt.cluster)) and not cluster.spec.shared:
            has = cluster.spec.largest()
        needs = {name: float(math.ceil(demand[name])) for name in lacking(demand, has)}
        if not needs:
            return
        why = f"together the project's apps need {format_resources(needs)}"
        grown = host.grown | {f"{name}s": amount for name, amount in needs.items()}
        extra = host.hosting | {"memory": None, "gpus": None, "cpus": None}
        extra |= {f"{name}s": amount - has.get(name, 0) for name, amount in needs.items()}
        caller = hosting_jobs.caller_of(host)
        try:
            await forecasts.forecast(
                gateway,
                caller,
                hosting_jobs.spec_for(gateway.config, host.project, host.hosting | grown),
                Purpose.HOSTING,
            )
        except Invalid as refusal:
            reason = f"{why}, and cannot have a cluster so large: {refusal}"
            if not (new := [version for version in deploying if not version.proven]):
                raise Invalid(reason) from None
            # Only the largest, since the others may fit without it.
            largest = max(new, key=lambda version: [demands[version.id].get(name, 0) for name in sorted(needs)[::-1]])
            await gateway.db.write(_fail_versions, {largest.id: reason})
            return
        # Apps that run must not give up their cluster only to wait in the queue.
        if any(app["serving"] for app in found.observed.values()):
            room = await forecasts.forecast(
                gateway, caller, hosting_jobs.spec_for(gateway.config, host.project, extra), Purpose.HOSTING
            )
            if not room.starts_now:
                raise Unavailable(f"{why}, and wait for room in queue {room.queue}: {room.reason}")
        await gateway.db.write(self._replace_hosting_job, host, grown)

    def _replace_hosting_job(self, tx: Tx, seen: AppHost, grown: dict[str, float]) -> None:
        if (host := store.lock_host(tx, self._project)) and host.hosting_job == seen.hosting_job:
            hosting_jobs.start(tx, self._gateway, host, host.hosting, grown)

    async def _vacate_cluster(self, name: str, spec: ClusterSpec) -> None:
        """Take the apps off a cluster that the hosting job has left, so that they do not run uncharged."""
        gateway = self._gateway
        owned = gateway.backends.get(spec.backend).owns_clusters
        cluster = await gateway.db.read(clusters.get, name)
        if owned and cluster:
            is_ending = await gateway.db.read(attempts.told_to_end, name)
            if cluster.state is not ClusterState.DELETING and any(is_ending.values()):
                return
            cluster = await gateway.db.write(clusters.release, name, "its apps have left")
        lives_on = cluster if cluster and cluster.state is not ClusterState.DELETING else None
        if lives_on or not owned:
            try:
                serve = await self._serve_on(name, spec)
                await serve.reconcile(gateway.vault.open(lives_on.sealed) if lives_on else "", [], {})
            except (RayUnreachable, Unavailable) as error:
                if lives_on:
                    raise
                log.warning("the apps of project %s may be left on back end %s: %s", spec.project, spec.backend, error)
        await self._change_host(cluster=None, cluster_spec=None, observed={})

    async def _serve_on(self, name: str, spec: ClusterSpec) -> ServeInstance:
        if self._serve is None or self._serve.cluster != name:
            if self._serve:
                await self._serve.close()
            self._serve = ServeInstance(self._gateway, self._locks, name, spec)
        return self._serve

    async def _change_host(self, **changes: Any) -> None:
        def change(tx: Tx) -> None:
            if host := store.lock_host(tx, self._project):
                store.change_host(tx, host, **changes)

        await self._gateway.db.write(change)


def _failed_to_start(found: ProjectApps) -> dict[int, str]:
    """Return a failure reason by id for each new version, if the hosting job failed before it started.

    Versions that have run before are left out, so their cluster is tried again.
    """
    hosting_job = found.hosting_job
    if hosting_job is None or hosting_job.state is not JobState.FAILED or hosting_job.started_at is not None:
        return {}
    why = f"job {hosting_job.id}, which was to hold the apps' cluster, failed: {hosting_job.reason}"
    return {version.id: why for version in to_run(found.versions) if not version.proven}


def _needs_hosting_job(found: ProjectApps) -> bool:
    """Return whether apps should run but have no live hosting job, and the back-off has passed."""
    hosting_job = found.hosting_job
    if not to_run(found.versions) or (hosting_job and not hosting_job.state.ended):
        return False
    if hosting_job is None:
        return True
    return (
        time.time() - (hosting_job.created_at if hosting_job.started_at else hosting_job.changed_at)
        > _HOSTING_JOB_BACKOFF
    )


def _can_release(found: ProjectApps) -> bool:
    """Return whether the project has no app to run, so that its hosting job can stop."""
    return not found.versions or (not to_run(found.versions) and found.host.hosting_job is not None)


def _all_running(found: ProjectApps) -> bool:
    return bool(found.versions) and all(
        version.proven and found.observed.get(version.name, {}).get("status") == "RUNNING"
        for version in to_run(found.versions)
    )


def _status(result: ServeStatus, version: AppVersion) -> str | None:
    status: str | None = result.observed.get(version.name, {}).get("status")
    return status


def _report_status(tx: Tx, version: AppVersion, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Emit an event if a version has begun to run or, having run, has stopped working."""
    status = now.get("status")
    if status == "RUNNING" and (not version.proven or before.get("status") != status):
        events.report(tx, version, "running", "is running")
    elif status in _NOT_WORKING and version.proven and before.get("status") not in _NOT_WORKING:
        events.report_problem(tx, version, "unhealthy", now["message"] or "")


def _fail_versions(tx: Tx, reasons: dict[int, str]) -> None:
    """Mark versions as failed. The next pass goes back to each app's last version that ran, if there is one."""
    for version_id, reason in reasons.items():
        if (version := store.get_version(tx, version_id)) and not version.failure:
            events.report_problem(tx, version, "failed", reason)
        store.change_version(tx, version_id, failure=reason)
    tx.notify(store.TOPIC)
