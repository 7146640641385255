"""A queue's meters and charts, as numbers for a template to draw."""

from dataclasses import dataclass

from raygate.domain.views import QueueInfo, QuotaUse
from raygate.services.queue_history import KEPT, SLOT, key_of
from raygate.store.samples import Sample

_SPANS = (3600, 6 * 3600, KEPT)


@dataclass(frozen=True, kw_only=True)
class Chart:
    """Drawn in a box that is `slots` wide and 100 high."""

    seconds: int
    slots: int
    outline: str
    """An SVG path."""
    peak: float
    quota_at: float | None


@dataclass(frozen=True, kw_only=True)
class QueueCharts:
    use: list[tuple[QuotaUse, Chart]]
    running: Chart
    waiting: Chart


def charts_of(queue: QueueInfo, samples: list[Sample]) -> QueueCharts:
    """`samples` end with the present. A history that is shorter than a day gets a shorter axis."""
    use = [
        (quota, _chart({sample.slot: sample.used.get(key_of(quota), 0) for sample in samples}, quota.nominal))
        for quota in queue.quota
    ]
    return QueueCharts(
        use=use,
        running=_chart({sample.slot: sample.running for sample in samples}),
        waiting=_chart({sample.slot: sample.waiting for sample in samples}),
    )


def _chart(values: dict[int, float], quota: float | None = None) -> Chart:
    end = max(values) + SLOT
    seconds = next((span for span in _SPANS if end - min(values) <= span), KEPT)
    peak = max(values.values())
    top = max(peak, quota or 0) or 1

    def height(amount: float) -> float:
        return round(100 - 92 * amount / top, 1)

    heights = [height(values.get(slot, 0)) for slot in range(end - seconds, end, SLOT)]
    steps = "".join(f"H{at}V{y:g}" for at, y in enumerate(heights) if at == 0 or y != heights[at - 1])
    return Chart(
        seconds=seconds,
        slots=len(heights),
        outline=f"M0 100{steps}H{len(heights)}V100",
        peak=peak,
        quota_at=height(quota) if quota else None,
    )
