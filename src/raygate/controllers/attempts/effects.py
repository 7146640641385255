"""Carrying out the effects that `decide` asks for, on one attempt's cluster."""

import asyncio
import contextlib
from dataclasses import replace
from typing import assert_never

from raygate.blobs.base import MissingBlob
from raygate.controllers.attempts import dispatch, reports
from raygate.controllers.attempts.job_module import send_job_module
from raygate.controllers.attempts.kept_clusters import send_keeper
from raygate.controllers.attempts.preparation import Prepared, SetupFailed, prepare
from raygate.controllers.clusters.clusters import ClusterReconciler
from raygate.controllers.clusters.poller import Pause
from raygate.controllers.logs.evidence import Evidence
from raygate.controllers.logs.log_copier import UNREACHED, LogCopier
from raygate.controllers.runtime.loops import RETRY_PAUSE
from raygate.domain.environments.runtime_env import RuntimeEnv
from raygate.domain.errors import Invalid
from raygate.domain.jobs.decisions import Effect
from raygate.domain.jobs.logs import LogRecord
from raygate.domain.jobs.observation import Findings
from raygate.domain.jobs.records import Attempt, Job, Outcome
from raygate.domain.states import Cause
from raygate.rayclient.cancel import cancel
from raygate.rayclient.client import RayClient, RayJob
from raygate.rayclient.errors import RayRefused, RayUnreachable
from raygate.rayclient.package_list import LIST_PACKAGES, read_package_list
from raygate.services.environments import environments
from raygate.services.gateway import Gateway
from raygate.services.jobs.jobs import full_spec, given_secrets, hidden_values
from raygate.services.jobs.log_segments import SegmentWriter
from raygate.services.storage.storage import variables_for
from raygate.store.jobs import logs

_PACKAGE_LIST_TRIES = 20


class Effects:
    """It keeps what one effect has made for the next. Nothing in it decides anything, and all can be made again."""

    _ray_job: RayJob
    """From the last LOOK that found one."""
    _env: RuntimeEnv
    """From the last PREPARE, with the packages' names on the cluster."""

    def __init__(self, gateway: Gateway, cluster: ClusterReconciler) -> None:
        self._gateway = gateway
        self._cluster = cluster
        self._building: asyncio.Task[Prepared] | None = None
        self._copier: LogCopier | None = None
        self._evidence = Evidence(gateway, cluster)
        self._package_list_tries = _PACKAGE_LIST_TRIES

    async def carry_out(
        self, effect: Effect, job: Job, attempt: Attempt, found: Findings, pause: Pause
    ) -> Findings | None:
        """`found` with what it has found, or None if the pass is over. Raises RayUnreachable."""
        match effect:
            case Effect.BUILD:
                self._build(job, attempt)
                return None
            case Effect.FOLLOW:
                (await self._log(job, attempt)).follow()
                self._evidence.follow(job, attempt, self._ray_job)
                await self._record_packages(job, attempt)
                return None
            case Effect.VERIFY:
                return replace(found, verified=True) if await self._cluster.verify() else None
            case Effect.PREPARE | Effect.SUBMIT:
                return await self._send(effect, job, attempt, found)
            case Effect.LOOK:
                return await self._look(job, attempt, found, pause)
            case Effect.CANCEL:
                await cancel(self._ray, attempt.submission_id)
                # The submit may have arrived just before that, and then it is stopped like any other.
                return replace(found, cancelled=True, looked=False)
            case Effect.STOP | Effect.KILL:
                if effect is Effect.KILL:
                    await cancel(self._ray, attempt.submission_id)
                await self._ray.stop(attempt.submission_id)
                return replace(found, signalled=True)
            case Effect.COLLECT:
                await self._collect(job, attempt)
                return replace(found, collected=True, verified=False)
            case Effect.CLOSE:
                problem = await self._finish(job, attempt)
                explanation = await self._evidence.finish(job, attempt)
                return replace(found, closed=True, log_problem=problem, explanation=explanation)
            case _:
                assert_never(effect)

    async def close(self) -> None:
        """End what runs in the background."""
        if self._building:
            self._building.cancel()
            await asyncio.gather(self._building, return_exceptions=True)
        if self._copier:
            await self._copier.stop_following()
        await self._evidence.close()

    @property
    def last_seen(self) -> RayJob:
        return self._ray_job

    @property
    def _ray(self) -> RayClient:
        if self._cluster.poller is None:
            raise RayUnreachable("the gateway has closed its connection to it")
        return self._cluster.poller.ray

    def _build(self, job: Job, attempt: Attempt) -> asyncio.Task[Prepared]:
        task = self._building
        if task is None or (task.done() and not isinstance(task.exception(), SetupFailed | Invalid | None)):
            building = prepare(self._gateway, job, self._cluster.cluster.spec, attempt.submission_id)
            task = self._building = asyncio.create_task(building)
        return task

    async def _send(self, effect: Effect, job: Job, attempt: Attempt, found: Findings) -> Findings:
        building = self._build(job, attempt)
        if (await asyncio.wait([building], timeout=RETRY_PAUSE))[1]:
            return replace(found, building=True, trouble="its environment is being prepared")
        try:
            prepared = building.result()
            if effect is Effect.SUBMIT:
                await self._submit(job, attempt, prepared)
                return replace(found, submitted=True)
            await self._upload(job, attempt)
            return replace(found, prepared=True, verified=False)
        except SetupFailed as failure:
            await self._log_instead(attempt, failure.log)
            return replace(found, refusal=failure.outcome)
        except (Invalid, RayRefused) as refusal:
            reason = reports.masked(self._gateway, job, attempt, str(refusal))
        except MissingBlob:
            reason = "its package is missing from the gateway's blob store"
        return replace(found, refusal=Outcome(Cause.SETUP, reason))

    async def _upload(self, job: Job, attempt: Attempt) -> None:
        gateway, ray = self._gateway, self._ray
        env = await dispatch.send_packages(gateway, ray, full_spec(gateway, job).runtime_env, job.packages, attempt)
        # Elsewhere, a job without a folder may count on the files of its image.
        if gateway.backends.local(self._cluster.cluster.spec.backend):
            env = await dispatch.send_empty_folder(ray, env, attempt)
        self._env = await send_job_module(ray, env)

    async def _submit(self, job: Job, attempt: Attempt, prepared: Prepared) -> None:
        gateway, ray, cluster = self._gateway, self._ray, self._cluster
        env = dispatch.with_requirements(gateway, self._env, prepared, attempt)
        secrets = given_secrets(gateway, attempt)
        env = dispatch.cluster_env(gateway, cluster.status, await ray.version(), job.owner, env, secrets)
        storage = await variables_for(gateway, job, cluster.cluster.spec)
        grace = cluster.profile.grace_for(job.spec.stop_grace)
        body = dispatch.submission(gateway, job, attempt, env, prepared, grace, cluster.status.moved_mounts, storage)
        body = dispatch.beside_its_gpus(body, job, cluster.cluster.spec)
        await send_keeper(ray, job, body)
        await ray.submit(body)

    async def _look(self, job: Job, attempt: Attempt, found: Findings, pause: Pause) -> Findings | None:
        if (poller := self._cluster.poller) is None:
            return None
        if (seen := await poller.look(attempt.submission_id, self._cluster.jobs, pause.in_step)) is None:
            return replace(found, looked=True, report=None)
        self._ray_job = seen
        printed_at = (self._copier.grew_at or attempt.started_at) if self._copier else None
        report = await reports.of(self._gateway, self._cluster, job, attempt, seen, printed_at)
        if not report.verdict and (report.waits or not attempt.signals):
            self._evidence.waits = report.waits
        return replace(found, looked=True, report=report)

    async def _collect(self, job: Job, attempt: Attempt) -> None:
        ended = self._ray_job
        if ended.node:
            await self._record_packages(job, attempt)
            await (await self._log(job, attempt)).catch_up(self._ray, ended)
            await self._evidence.collect(job, attempt, ended)
        elif not attempt.ending and (message := ended.record.get("message")):
            await self._log_instead(
                attempt, f"{reports.masked(self._gateway, job, attempt, message).rstrip()}\n".encode()
            )

    async def _finish(self, job: Job, attempt: Attempt) -> str | None:
        """Returns why the end of the log may be missing."""
        if self._building and not attempt.accepted_at:
            with contextlib.suppress(RayUnreachable):
                await dispatch.drop_packages(self._gateway, self._ray, job, attempt)
        if self._copier:
            await self._copier.finish()
        problem = self._copier.problem if self._copier else UNREACHED
        return problem if attempt.started_at else None

    async def _log(self, job: Job, attempt: Attempt) -> LogCopier:
        if self._copier is None:
            record, hidden = await self._log_record(attempt), hidden_values(self._gateway, job, attempt)
            self._copier = LogCopier(self._gateway, self._cluster, record, self._ray_job, hidden)
        return self._copier

    async def _log_instead(self, attempt: Attempt, text: bytes) -> None:
        """For an attempt whose command never began, and which so has no log on the cluster."""
        if not (record := await self._log_record(attempt)).size:
            await SegmentWriter(self._gateway, record).append(text, len(text))

    async def _log_record(self, attempt: Attempt) -> LogRecord:
        return await self._gateway.db.read(logs.current, LogRecord(job=attempt.job, attempt=attempt.number))

    async def _record_packages(self, job: Job, attempt: Attempt) -> None:
        """The list is worth a few tries while the job runs, and one at its end."""
        seen, tries = self._ray_job, self._package_list_tries
        if seen.node and LIST_PACKAGES in seen.record["entrypoint"] and (tries > 1 or (tries and seen.ended)):
            self._package_list_tries -= 1
            with contextlib.suppress(RayUnreachable):
                lines = await read_package_list(self._ray, seen.node, attempt.submission_id)
                hidden = hidden_values(self._gateway, job, attempt)
                await self._gateway.db.write(environments.record_packages, job, lines, hidden)
                self._package_list_tries = 0
