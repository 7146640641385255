"""Computes the charts of a job's utilization, for its page."""

from dataclasses import dataclass

from raygate.domain.jobs.inspecting_views import JobUse, ResourceUse

_TITLES = {"cpu": "CPUs", "memory": "Memory", "gpu": "Busy GPUs", "gpu_memory": "GPU memory"}


@dataclass(frozen=True)
class UseChart:
    """The chart of one resource, in a box that is 1000 wide and 100 high."""

    title: str
    use: ResourceUse
    seconds: float
    outline: str
    booked_at: float | None


def utilization_charts(use: JobUse) -> list[UseChart]:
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
