"""The routes that show why a job fails or hangs: its workers' log, Ray's own log of it, and its stacks."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from raygate.api.context import TheCaller, TheGateway
from raygate.api.v1.jobs import Offset, Tail
from raygate.domain.jobs.logs import RAY
from raygate.domain.jobs.stack_views import Stacks
from raygate.domain.jobs.worker_lines import LineFilter
from raygate.services.jobs import logs, stacks, worker_logs

router = APIRouter(tags=["jobs"])

Name = Annotated[str | None, Query(max_length=200)]


@router.get("/jobs/{job_id}/workers/log", response_class=PlainTextResponse)
async def read_workers_log(
    gateway: TheGateway,
    caller: TheCaller,
    job_id: str,
    offset: Offset = 0,
    tail: Tail = None,
    attempt: int | None = None,
    task: Name = None,
    actor: Name = None,
    node: Name = None,
    wait: Annotated[bool, Query(description="At the log's end, wait a few seconds for more.")] = False,
) -> Response:
    """Return a page of the lines that the job's tasks and actors printed. `tail` counts lines before filtering.

    X-Log-End is the offset of the next page, and X-Log-Size that of the end of what is stored. X-Log-Complete is
    `true` on the last page of an ended job.
    """
    log = await worker_logs.open_fresh(gateway, caller, job_id, offset, wait)
    page = await worker_logs.page(log, LineFilter(task=task, actor=actor, node=node), offset, tail, attempt)
    place = {"X-Log-End": str(page.end), "X-Log-Size": str(page.size), "X-Log-Complete": str(page.complete).lower()}
    return PlainTextResponse(page.data, headers=place | {"X-Content-Type-Options": "nosniff"})


@router.get("/jobs/{job_id}/ray/log", response_class=PlainTextResponse)
async def read_rays_log(gateway: TheGateway, caller: TheCaller, job_id: str, attempt: int | None = None) -> Response:
    """Return what Ray and the platform reported on a failed attempt, by default the last that has such a log."""
    log = await logs.open_log(gateway, caller, job_id, RAY)
    if attempt is None:
        attempt = max((record.attempt for record in log.records if record.size), default=None)
    text = b"".join([chunk.data async for chunk in log.read(*await log.span(attempt=attempt), banners=False)])
    return PlainTextResponse(text, headers={"X-Content-Type-Options": "nosniff"})


@router.get("/jobs/{job_id}/stacks")
async def get_stacks(gateway: TheGateway, caller: TheCaller, job_id: str) -> Stacks:
    """Return the Python stacks of the job's driver and busy workers.

    For a job that timed out, these are the stacks from shortly before the timeout.
    """
    return await stacks.of_job(gateway, caller, job_id)
