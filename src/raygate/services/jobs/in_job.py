"""What a job's own code may do, with a token that lasts as long as its attempt."""

import asyncio
import hmac
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from raygate.domain.callers import Caller
from raygate.domain.environments.runtime_env import check_json
from raygate.domain.errors import Forbidden, Invalid, Unauthenticated
from raygate.domain.jobs.records import Attempt, Job
from raygate.domain.jobs.tokens import TOKEN, TOKEN_VARIABLE
from raygate.domain.jobs.transitions import Transition
from raygate.domain.masking import mask_text
from raygate.domain.states import Role
from raygate.domain.views import Progress
from raygate.services.gateway import Gateway
from raygate.services.jobs.jobs import hidden_values
from raygate.store import attempts, job_values, jobs
from raygate.store.database import Tx


@dataclass(frozen=True)
class RunningAttempt:
    """The job and the attempt that a request from inside a job comes from."""

    job: Job
    attempt: Attempt


async def authenticate(gateway: Gateway, token: str | None) -> RunningAttempt:
    if token and (parts := TOKEN.fullmatch(token)):
        seq = int(parts[1])
        job, attempt = await gateway.db.read(lambda tx: (jobs.get(tx, seq), attempts.live_of_job(tx, seq)))
        given = gateway.vault.open(attempt.sealed).get(TOKEN_VARIABLE, "") if attempt and attempt.sealed else ""
        if job and attempt and hmac.compare_digest(given, token):
            gateway.access.check_rate(f"jobs of {job.project}")
            return RunningAttempt(job, attempt)
    raise _not_running()


async def arguments(gateway: Gateway, running: RunningAttempt) -> dict[str, Any]:
    return await gateway.db.read(job_values.arguments, running.job.seq)


async def save_result(gateway: Gateway, running: RunningAttempt, body: bytes) -> None:
    as_json = await asyncio.to_thread(_masked_result, body, hidden_values(gateway, running.job, running.attempt))
    await gateway.db.write(
        lambda tx: job_values.set_result(tx, _lock_live(tx, running).seq, running.attempt.number, as_json)
    )


async def report_progress(gateway: Gateway, running: RunningAttempt, progress: Progress) -> None:
    masked = _masked(asdict(progress), hidden_values(gateway, running.job, running.attempt))
    await gateway.db.write(lambda tx: jobs.change(tx, _lock_live(tx, running), Transition.UPDATED, progress=masked))


async def file_user(gateway: Gateway, running: RunningAttempt, name: str) -> Caller:
    """Return the caller as whom the job may use this file or folder.

    Raises Forbidden if it runs another project's program, and its arguments do not name the file.
    """
    job = running.job
    if job.is_guest:
        named = _strings_in(await arguments(gateway, running))
        if not any(name == text != "" or (text.endswith("/") and name.startswith(text)) for text in named):
            raise Forbidden(
                f"a shared program may use only the files that its arguments name, and not {name[:200]!r}; "
                "an argument that ends in / names a folder"
            )
    return Caller(token_id="", user=job.user, project=job.project, role=Role.MEMBER)


def _lock_live(tx: Tx, running: RunningAttempt) -> Job:
    job, attempt = jobs.lock(tx, running.job.seq), attempts.live_of_job(tx, running.job.seq)
    if job is None or attempt is None or attempt.id != running.attempt.id:
        raise _not_running()
    return job


def _not_running() -> Unauthenticated:
    return Unauthenticated("this needs the token of a running attempt, which a job finds in its environment")


def _masked_result(body: bytes, hidden: list[str]) -> str:
    try:
        check_json(result := json.loads(body))
    except (ValueError, RecursionError) as error:
        raise Invalid(f"the result is not valid JSON: {error}") from None
    return json.dumps(_masked(result, hidden), ensure_ascii=False)


def _masked(value: Any, hidden: list[str]) -> Any:
    if isinstance(value, dict):
        return {_masked(key, hidden): _masked(item, hidden) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, hidden) for item in value]
    holds_one = isinstance(value, str) and any(secret.strip() in value for secret in hidden)
    return mask_text(value, hidden) if holds_one else value


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)
