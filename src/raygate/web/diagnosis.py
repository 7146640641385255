"""The page of a job's stacks."""

from fastapi import Response

from raygate.services.jobs import jobs, stacks
from raygate.web.context import TheVisit
from raygate.web.edge import page_router

router = page_router()


@router.get("/jobs/{job_id}/stack")
async def show_stacks(visit: TheVisit, job_id: str) -> Response:
    job = (await jobs.get(visit.gateway, visit.caller, job_id)).info
    return visit.page("job_stacks.html", job=job, found=await stacks.of_job(visit.gateway, visit.caller, job.id))
