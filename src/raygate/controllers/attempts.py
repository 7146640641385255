"""Sees one attempt through. It can be dropped at any line and started again from what is stored."""

import asyncio
import contextlib
import time
from dataclasses import replace
from typing import Any

from raygate.blobs.base import MissingBlob
from raygate.controllers import dispatch, outcomes
from raygate.controllers.board import JobBoard, Pause
from raygate.controllers.clusters import ClusterKeeper
from raygate.controllers.log_copier import LogCopier
from raygate.controllers.loops import RETRY_PAUSE
from raygate.controllers.preparation import Prepared, SetupFailed, prepare
from raygate.domain.config import Profile
from raygate.domain.errors import Invalid
from raygate.domain.jobs import Attempt, Job, Outcome
from raygate.domain.logs import LogRecord
from raygate.domain.masking import mask_text
from raygate.domain.quantities import format_duration
from raygate.domain.states import Cause, ClusterState, JobState
from raygate.rayclient.cancel import GATE_EXIT_CODE, cancel
from raygate.rayclient.client import RayClient, RayJob
from raygate.rayclient.errors import LogMissing, RayRefused, RayUnreachable
from raygate.rayclient.package_list import LIST_PACKAGES, read_package_list
from raygate.services import environments, in_job, lifecycle, secrets
from raygate.services.gateway import Gateway
from raygate.services.jobs import env_values, full_spec, hidden_values
from raygate.services.log_segments import SegmentWriter
from raygate.store import attempts, jobs, logs, signals
from raygate.store.database import Tx

_DRIVER_FIELDS = ("job_id", "driver_info", "driver_agent_http_address", "driver_node_id")
_STOP_INTERVAL = 5.0
_STOP_PATIENCE = 60.0
_LOG_TRIES = 60
_MISSING_LOG_TRIES = 2
_PACKAGE_LIST_TRIES = 20


class AttemptRunner:
    job: Job
    attempt: Attempt
    _log_record: LogRecord

    def __init__(self, gateway: Gateway, keeper: ClusterKeeper, seq: int, attempt_id: int, began: float) -> None:
        """Its start timeout runs from `began`."""
        self._gateway = gateway
        self._keeper = keeper
        self._seq = seq
        self._attempt_id = attempt_id
        self._alarm = signals.Alarm()
        self._began = began
        self._noticed: Cause | None = None
        self._copier: LogCopier | None = None
        self._copying: asyncio.Task[None] | None = None
        self._ended: RayJob | None = None
        self._pause = Pause(0)
        self._log_failures = 0
        self._log_is_whole = False
        self._log_problem: str | None = None
        self._first_stop: float | None = None
        self._last_stop = 0.0
        self._preparing: asyncio.Task[Prepared] | None = None
        self._package_tries = _PACKAGE_LIST_TRIES

    def notice(self, ending: Cause | None) -> None:
        """Take in what others have stored."""
        if ending != self._noticed:
            self._noticed = ending
            self._alarm.ring()

    async def run(self) -> None:
        self._keeper.watchers.add(self._alarm)
        try:
            with contextlib.suppress(lifecycle.AttemptOver):
                self.job, self.attempt = await self._gateway.db.read(self._read)
                self._log_record = (await self._gateway.db.read(logs.of_drivers, self._seq))[self.attempt.number - 1]
                outcome = await self._see_through()
                if self._preparing and not self.attempt.accepted_at and (board := self._keeper.board):
                    with contextlib.suppress(RayUnreachable):
                        await dispatch.drop_packages(self._gateway, board.ray, self.job, self.attempt)
                if self.attempt.started_at and not self._log_is_whole:
                    outcome = replace(outcome, log_problem=self._log_problem or "its cluster was lost first")
                await self._stop_copying()
                if self._copier:
                    await self._copier.finish()
                await self._gateway.db.write(lifecycle.finish, self.attempt, outcome)
        finally:
            self._keeper.watchers.discard(self._alarm)
            if self._preparing:
                self._preparing.cancel()
                await asyncio.gather(self._preparing, return_exceptions=True)
            await self._stop_copying()

    @property
    def _profile(self) -> Profile:
        return self._gateway.config.profiles.get(self._keeper.cluster.spec.profile) or Profile()

    def _read(self, tx: Tx) -> tuple[Job, Attempt]:
        job, attempt = jobs.get(tx, self._seq), attempts.live_of_job(tx, self._seq)
        if job is None or attempt is None or attempt.id != self._attempt_id:
            raise lifecycle.AttemptOver
        return job, attempt

    async def _see_through(self) -> Outcome:
        while True:
            try:
                if outcome := await self._step():
                    return outcome
                self._pause = self._next_pause()
            except RayUnreachable as error:
                await self._say(f"cluster {self.attempt.cluster} is not answering: {error}")
                await self._keeper.verify()
                self._pause = Pause(RETRY_PAUSE)
            if await self._alarm.wait(self._pause.seconds):
                self.job, self.attempt = await self._gateway.db.read(self._read)

    def _next_pause(self) -> Pause:
        if self._keeper.board and self.attempt.accepted_at:
            return self._keeper.board.pause(time.time() - self.job.changed_at, len(self._keeper.watchers))
        return Pause(RETRY_PAUSE)

    async def _step(self) -> Outcome | None:
        if self._copying and self._copying.done():
            await self._stop_copying()
        if not self.attempt.ending and (overdue := self._overdue()):
            await self._gateway.db.write(lifecycle.end_early, self._seq, *overdue)
            self.job, self.attempt = await self._gateway.db.read(self._read)
        if self.attempt.ending and self.attempt.dispatched_at is None:
            return self._as_told()
        if self._keeper.gone:
            return self._with_cluster()
        cluster, board = self._keeper.cluster, self._keeper.board
        if self.attempt.dispatched_at is None and self._keeper.outage:
            return Outcome(Cause.CLUSTER_START, f"back end {cluster.spec.backend} became unavailable", harmless=True)
        if board is None:
            if not self.attempt.accepted_at:
                self._preparation()  # While the cluster starts.
            if cluster.reason:
                await self._say(f"cluster {cluster.name} is {cluster.state}: {cluster.reason}")
            return None
        if self.attempt.dispatched_at is None:
            return await self._dispatch(board.ray)
        sharing = len(self._keeper.watchers)
        seen = self._ended or await board.look(self.attempt.submission_id, sharing, self._pause.in_step)
        if seen is None:
            return await self._unknown_to_ray(board.ray)
        # First, so that whatever else keeps failing, a time limit still holds.
        if self.attempt.ending and not seen.ended:
            await self._stop(board.ray, seen)
        await self._record_progress(board, seen)
        await self._record_packages(board.ray, seen)
        if seen.ended:
            return await self._conclude(board.ray, seen)
        if seen.node and not self._copying:
            self._copying = asyncio.create_task(self._log(seen).follow(lambda: self._keeper.board))
        return None

    def _overdue(self) -> tuple[Cause, str] | None:
        spec, started_at = self.job.spec, self.attempt.started_at
        if started_at is not None:
            if spec.timeout and time.time() - started_at > spec.timeout:
                return Cause.TIMEOUT, f"it ran past its time limit of {format_duration(spec.timeout)}"
            return None
        limit = spec.start_timeout or self._profile.start_timeout
        if time.time() - max(self._began, self._keeper.held_until) > limit:
            return Cause.START_TIMEOUT, f"it did not start within {format_duration(limit)}; {self.job.reason}"
        return None

    async def _dispatch(self, ray: RayClient) -> Outcome | None:
        """Also repeats a submit that may not have arrived, under the same id."""
        gateway, job, spec = self._gateway, self.job, full_spec(self._gateway, self.job)
        if (await asyncio.wait([self._preparation()], timeout=RETRY_PAUSE))[1]:
            await self._say("its environment is being prepared")
            self._alarm.ring()
            return None
        try:
            prepared = self._preparation().result()
            env = await dispatch.send_packages(gateway, ray, spec.runtime_env, job.packages, self.attempt)
            # Elsewhere, a job without a folder may count on the files of its image.
            if gateway.backends.local(self._keeper.cluster.spec.backend):
                env = await dispatch.send_empty_folder(ray, env, self.attempt)
            env = await dispatch.send_job_module(ray, env)
            # A dead cluster found now costs the job nothing. Found after the next write, it costs an attempt.
            if not await self._keeper.verify():
                return None
            self.job, self.attempt = await gateway.db.write(self._mark_dispatched)
            if self.attempt.ending or self.attempt.accepted_at:
                self._alarm.ring()
                return None
            env = dispatch.with_requirements(gateway, env, prepared, self.attempt)
            seen, version = self._keeper.observation, await ray.version()
            env = dispatch.cluster_env(gateway, seen, version, job.owner, env, self._secrets())
            await ray.submit(dispatch.submission(gateway, job, self.attempt, env, prepared, self._profile.stop_grace))
        except SetupFailed as failure:
            if not self._log_record.size:
                await SegmentWriter(gateway, self._log_record).append(failure.log, len(failure.log))
            return failure.outcome
        except (Invalid, RayRefused) as refusal:
            return Outcome(Cause.SETUP, self._masked(str(refusal)))
        except MissingBlob:
            return Outcome(Cause.SETUP, "its package is missing from the gateway's blob store")
        await self._advance({}, accepted_at=time.time())
        return None

    def _preparation(self) -> asyncio.Task[Prepared]:
        if self._preparing is None:
            cluster = self._keeper.cluster.spec
            self._preparing = asyncio.create_task(prepare(self._gateway, self.job, cluster, self.attempt.submission_id))
        return self._preparing

    async def _record_packages(self, ray: RayClient, seen: RayJob) -> None:
        if not (seen.node and LIST_PACKAGES in seen.record["entrypoint"] and self._package_tries):
            return
        # The list is worth a few tries while the job runs, and one at its end.
        if self._package_tries > 1 or seen.ended:
            self._package_tries -= 1
            with contextlib.suppress(RayUnreachable):
                lines = await read_package_list(ray, seen.node, self.attempt.submission_id)
                hidden = hidden_values(self._gateway, self.job, self.attempt)
                await self._gateway.db.write(environments.record_packages, self.job, lines, hidden)
                self._package_tries = 0

    def _mark_dispatched(self, tx: Tx) -> tuple[Job, Attempt]:
        if self.attempt.dispatched_at:
            # Still a write: a leader that was deposed must not submit what another has since seen through.
            return lifecycle.advance(tx, self.attempt, {})
        vault = self._gateway.vault
        stored = secrets.sealed_for(tx, self._gateway, self.job.owner, self.job.spec.secrets)
        # The attempt keeps its own copy, so that a secret that is changed meanwhile is still masked.
        given = {name: vault.open(value) for name, value in stored.items()}
        sealed = vault.seal(given | {in_job.TOKEN_VARIABLE: in_job.new_token(self.job)})
        reason = mask_text(outcomes.pending_reason(self.job.shown_spec), ())
        return lifecycle.advance(tx, self.attempt, {"reason": reason}, dispatched_at=time.time(), sealed=sealed)

    async def _unknown_to_ray(self, ray: RayClient) -> Outcome | None:
        if not await self._keeper.verify():
            return None
        if self.attempt.accepted_at:
            lost = Outcome(Cause.CLUSTER_LOST, f"cluster {self.attempt.cluster} no longer knows the job")
            return self._as_told() if self.attempt.ending else lost
        if self.attempt.ending:
            await cancel(ray, self.attempt.submission_id)
            # The submit may have arrived just before that, and then it is stopped like any other.
            return None if await ray.job(self.attempt.submission_id) else self._as_told()
        return await self._dispatch(ray)

    async def _record_progress(self, board: JobBoard, seen: RayJob) -> None:
        now, job, attempt = time.time(), self.job, self.attempt
        changes = {} if attempt.accepted_at else {"accepted_at": now}
        wanted: dict[str, Any] = {}
        if seen.node:
            driver = {field: seen.record.get(field) for field in _DRIVER_FIELDS}
            wanted = {"driver": driver, "driver_id": driver["job_id"], "started_at": job.started_at or now}
            changes |= {} if attempt.started_at else {"started_at": now}
        if attempt.ending is None and seen.node:
            unmet = await board.unmet_demand(job.driver_id) if job.driver_id and not seen.ended else None
            reason = f"its tasks wait for a node with {unmet}, and the cluster has none so large" if unmet else None
            wanted |= {"state": JobState.RUNNING, "reason": reason or f"on cluster {attempt.cluster}"}
        elif attempt.ending is None and attempt.started_at is None:
            wanted = {"reason": mask_text(outcomes.pending_reason(job.shown_spec), ())}
        await self._advance({name: value for name, value in wanted.items() if getattr(job, name) != value}, **changes)

    async def _stop(self, ray: RayClient, seen: RayJob) -> None:
        now = time.monotonic()
        if now - self._last_stop < _STOP_INTERVAL:
            return
        self._first_stop = self._first_stop or now
        if seen.node is None or now - self._first_stop > self._profile.stop_grace + _STOP_PATIENCE:
            await cancel(ray, self.attempt.submission_id)
        await ray.stop(self.attempt.submission_id)
        self._last_stop = now

    async def _conclude(self, ray: RayClient, ended: RayJob) -> Outcome | None:
        self._ended = ended
        await self._stop_copying()
        if ended.node and not self._log_is_whole and not self._log_problem:
            await self._copy_rest(ray, ended)
        elif not ended.node and not self.attempt.ending and (message := ended.record.get("message")):
            self._log(ended).take_instead(f"{self._masked(message).rstrip()}\n")
        if ended.status != "SUCCEEDED":
            # If the platform is taking the cluster away, that is the true cause.
            await self._keeper.verify()
            if self._keeper.cluster.state is ClusterState.DELETING:
                return None
        return self._as_ray_says(ended)

    async def _copy_rest(self, ray: RayClient, ended: RayJob) -> None:
        """Raises RayUnreachable for as long as it is worth trying again."""
        copier = self._log(ended)
        before = copier.copied
        try:
            await copier.catch_up(ray, ended)
            self._log_is_whole = True
        except RayUnreachable as error:
            # Only a healthy cluster that keeps failing here has lost the log.
            self._log_failures = 0 if copier.copied > before else self._log_failures + await self._keeper.verify()
            if self._log_failures < (_MISSING_LOG_TRIES if isinstance(error, LogMissing) else _LOG_TRIES):
                raise
            self._log_problem = f"the cluster would not give it: {error}"

    def _as_ray_says(self, ended: RayJob) -> Outcome:
        # A command that had come to its own end was neither preempted nor timed out, and must not run again for that.
        ending = self.attempt.ending
        if ending and ended.status != "SUCCEEDED" and (ending is Cause.STOPPED or not _exited_by_itself(ended)):
            return self._as_told()
        return outcomes.outcome_of(ended, self.job.shown_spec, self._masked(ended.record.get("message") or ""))

    def _as_told(self) -> Outcome:
        return Outcome(self.attempt.ending, self.attempt.reason)

    def _with_cluster(self) -> Outcome:
        cluster, attempt, ended = self._keeper.cluster, self.attempt, self._ended
        if ended and (ended.status == "SUCCEEDED" or _exited_by_itself(ended)):
            return self._as_ray_says(ended)
        may_be_running = attempt.dispatched_at is not None and not self._keeper.is_ours
        if attempt.ending:
            return replace(self._as_told(), may_be_running=may_be_running)
        cause = cluster.cause or Cause.CLUSTER_LOST
        what = "was evicted" if cause is Cause.PREEMPTED else "was lost" if cluster.ready_at else "could not start"
        was_warm = cluster.ready_at is not None and cluster.ready_at < attempt.admitted_at
        harmless = was_warm and attempt.dispatched_at is None
        reason = f"cluster {cluster.name} {what}: {cluster.reason}"
        return Outcome(cause, reason, harmless=harmless, may_be_running=may_be_running)

    async def _say(self, reason: str) -> None:
        if reason != self.job.reason and not self.attempt.ending:
            await self._advance({"reason": reason})

    async def _advance(self, job_changes: dict[str, Any], **changes: Any) -> None:
        if job_changes or changes:
            self.job, self.attempt = await self._gateway.db.write(
                lifecycle.advance, self.attempt, job_changes, **changes
            )

    def _secrets(self) -> dict[str, str]:
        return self._gateway.vault.open(self.attempt.sealed) if self.attempt.sealed else {}

    def _masked(self, message: str) -> str:
        """Ray's errors may quote the whole environment."""
        if self.job.is_guest:
            return f"the details are for project {self.job.owner} alone, which can run the program to see them"
        return mask_text(message, [*self._secrets().values(), *env_values(self._gateway, self.job)])

    def _log(self, seen: RayJob) -> LogCopier:
        if self._copier is None:
            hidden = hidden_values(self._gateway, self.job, self.attempt)
            self._copier = LogCopier(self._gateway, self._log_record, seen, hidden)
        return self._copier

    async def _stop_copying(self) -> None:
        """Raises whatever broke the copying."""
        if copying := self._copying:
            self._copying = None
            copying.cancel()
            await asyncio.wait([copying])
            if not copying.cancelled() and (error := copying.exception()):
                raise error


def _exited_by_itself(ended: RayJob) -> bool:
    code = ended.record.get("driver_exit_code") or 0
    return 0 < code < 128 and code != GATE_EXIT_CODE
