"""The route for a job's measured utilization."""

from fastapi import APIRouter

from raygate.api.context import TheCaller, TheGateway
from raygate.domain.jobs.inspecting_views import JobUse
from raygate.services.jobs import utilization

router = APIRouter(tags=["jobs"])


@router.get("/jobs/{job_id}/use")
async def get_use(gateway: TheGateway, caller: TheCaller, job_id: str) -> JobUse:
    """Return the CPU, memory and GPUs that a job's latest attempt used, beside what it booked."""
    return await utilization.of_job(gateway, caller, job_id)
