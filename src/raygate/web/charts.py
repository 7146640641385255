"""Computes a queue's charts, as numbers for a template to draw."""

from collections.abc import Mapping
from dataclasses import dataclass

from raygate.domain.capacity.views import QueueInfo, QuotaUse
from raygate.services.capacity.queue_history import KEPT, SLOT, key_of
from raygate.store.capacity.samples import Sample

_SPANS = (3600, 6 * 3600, KEPT)


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A step chart of one quantity over time, in a box that is `slots` wide and 100 high."""

    seconds: int
    slots: int
    outline: str
    """The chart's outline, as an SVG path."""
    peak: float
    quota_at: float | None


@dataclass(frozen=True, kw_only=True)
class QueueCharts:
    use: list[tuple[QuotaUse, Chart]]
    running: Chart
    waiting: Chart


def charts_of(queues: list[QueueInfo], history: dict[str, list[Sample]]) -> dict[str, QueueCharts]:
    """Return each queue's charts of quota in use, running jobs and waiting jobs, by the queue's name.

    All share one time axis, which ends now and is shorter than a day while the history is.
    """
    slots = [sample.slot for samples in history.values() for sample in samples]
    end = max(slots) + SLOT
    axis = range(end - next((span for span in _SPANS if end - min(slots) <= span), KEPT), end, SLOT)

    def of_queue(queue: QueueInfo, samples: list[Sample]) -> QueueCharts:
        use = [
            (quota, _chart(axis, {s.slot: s.used.get(key_of(quota), 0) for s in samples}, quota.nominal))
            for quota in queue.quota
        ]
        running, waiting = {s.slot: s.running for s in samples}, {s.slot: s.waiting for s in samples}
        return QueueCharts(use=use, running=_chart(axis, running), waiting=_chart(axis, waiting))

    return {queue.name: of_queue(queue, history[queue.name]) for queue in queues}


def _chart(axis: range, values: Mapping[int, float], quota: float | None = None) -> Chart:
    peak = max(values.values())
    top = max(peak, quota or 0) or 1

    def height(amount: float) -> float:
        return round(100 - 92 * amount / top, 1)

    heights = [height(values.get(slot, 0)) for slot in axis]
    steps = "".join(f"H{at}V{y:g}" for at, y in enumerate(heights) if at == 0 or y != heights[at - 1])
    return Chart(
        seconds=len(axis) * SLOT,
        slots=len(heights),
        outline=f"M0 100{steps}H{len(heights)}V100",
        peak=peak,
        quota_at=height(quota) if quota else None,
    )
