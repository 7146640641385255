"""The difference between two jobs, a job's code, and the charts of its use."""

from dataclasses import dataclass

from fastapi import Response
from fastapi.responses import StreamingResponse

from raygate.domain.environments.runtime_env import ARCHIVE_ENDINGS
from raygate.domain.jobs.inspecting_views import JobUse, ResourceUse
from raygate.features.inspecting import code, diff
from raygate.services.isolation.costly import costly
from raygate.web.context import TheVisit
from raygate.web.edge import page_router
from raygate.web.rendering import segment

router = page_router()

_TITLES = {"cpu": "CPUs", "memory": "Memory", "gpu": "Busy GPUs", "gpu_memory": "GPU memory"}


@dataclass(frozen=True)
class UseChart:
    """Drawn in a box that is 1000 wide and 100 high."""

    title: str
    use: ResourceUse
    seconds: float
    outline: str
    booked_at: float | None


@router.get("/jobs/{job_id}/diff")
@costly
async def show_diff(visit: TheVisit, job_id: str, since: str = "") -> Response:
    # A page may be on a shared screen, so it shows the values of nobody's variables.
    found = await diff.between(visit.gateway, visit.caller, job_id, since.strip() or None, values=False)
    return visit.page("job_diff.html", diff=found)


@router.get("/jobs/{job_id}/code")
async def download_code(visit: TheVisit, job_id: str) -> Response:
    package, content = await code.archive_of(visit.gateway, visit.caller, job_id)
    name = segment(job_id) + next(filter(package.name.endswith, ARCHIVE_ENDINGS))
    headers = {"Content-Length": str(package.size), "Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")


def use_charts(use: JobUse) -> list[UseChart]:
    if use.sampled_at is None or not use.history:
        return []
    start = use.history[0].at
    seconds = max((use.sampled_at - start).total_seconds(), 1)

    def chart(resource: ResourceUse) -> UseChart:
        top = max(resource.peak, resource.booked or 0) or 1

        def height(amount: float) -> float:
            return round(100 - 92 * amount / top, 1)

        steps = "".join(
            f"H{1000 * (point.at - start).total_seconds() / seconds:.0f}V{height(point.peaks[resource.resource]):g}"
            for point in use.history
            if resource.resource in point.peaks
        )
        booked_at = height(resource.booked) if resource.booked else None
        return UseChart(_TITLES[resource.resource], resource, seconds, f"M0 100{steps}H1000V100", booked_at)

    return [chart(resource) for resource in use.resources]
