"""The page of a job's stacks."""

from fastapi import Response

from raygate.services.jobs import jobs, stacks
from raygate.web.context import TheContext
from raygate.web.edge import page_router

router = page_router()


@router.get("/jobs/{job_id}/stack")
async def show_stacks(context: TheContext, job_id: str) -> Response:
    job = (await jobs.get(context.gateway, context.caller, job_id)).info
    return context.page("job_stacks.html", job=job, found=await stacks.of_job(context.gateway, context.caller, job.id))
