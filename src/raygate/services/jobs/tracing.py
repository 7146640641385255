"""Exports a job's trace. Spans are made from stored times, with ids derived from the job, so they survive a restart."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from raygate.domain.jobs.records import Attempt, Job
from raygate.domain.states import JobState


@dataclass(frozen=True, kw_only=True)
class Span:
    """A finished span. Its ids are in hexadecimal."""

    name: str
    trace: str
    id: str
    parent: str | None
    start: float
    end: float
    attributes: dict[str, str | int]
    error: str | None


# For the whole process, as logging's handlers are.
exporters: list[Callable[[Span], None]] = []


def is_on(job: Job) -> bool:
    """Return whether to export the job's spans: there is an exporter, and the submitter's trace, if any, is sampled."""
    return bool(exporters) and (job.traceparent is None or int(job.traceparent[-2:], 16) % 2 == 1)


def traceparent_for(job: Job, attempt: Attempt) -> str | None:
    """Return the traceparent for the job's code: the attempt's `run` span, or the submitter's if tracing is off."""
    return f"00-{_trace_id(job)}-{_span_id(job, f'run {attempt.number}')}-01" if is_on(job) else job.traceparent


def export(job: Job, history: Sequence[Attempt], ended: Attempt | None) -> None:
    """Export the spans of the attempt `ended`, and the job's own if it is over. Pass None if it ended while waiting."""
    for span in _spans(job, history, ended):
        for exporter in exporters:
            exporter(span)


def _spans(job: Job, history: Sequence[Attempt], ended: Attempt | None) -> Iterator[Span]:
    root = _span_id(job, "job")
    labels: dict[str, str | int] = {"project": job.project, "job": job.id, "queue": job.queue, "user": job.user}

    def span(name: str, own_id: str, parent: str | None, start: float, end: float, error: str | None) -> Span:
        attributes = {f"raygate.{key}": value for key, value in labels.items()}
        where = {"trace": _trace_id(job), "id": own_id}
        return Span(name=name, parent=parent, start=start, end=end, attributes=attributes, error=error, **where)

    now = job.changed_at
    if job.state.ended:
        failure = f"{job.cause}: {job.reason}" if job.state is JobState.FAILED else None
        yield span("job", root, job.traceparent and job.traceparent.split("-")[2], job.created_at, now, failure)

    number = ended.number if ended else job.attempts + 1
    queued_at = max([job.created_at, *(earlier.ended_at or 0 for earlier in history if earlier.number < number)])
    starts: dict[str, float | None] = {"queue": queued_at}
    if ended:
        labels |= {"attempt": number, "cluster": ended.cluster, "flavor": ended.flavor}
        starts |= {"cluster_start": ended.admitted_at, "dispatch": ended.dispatched_at, "run": ended.started_at}
    steps = [(name, start) for name, start in starts.items() if start is not None]
    for (name, start), end in zip(steps, [*(start for _, start in steps[1:]), now], strict=True):
        failure = f"{ended.cause}: {ended.reason}" if ended and ended.cause and name == steps[-1][0] else None
        yield span(name, _span_id(job, f"{name} {number}"), root, start, end, failure)


def _trace_id(job: Job) -> str:
    return job.traceparent.split("-")[1] if job.traceparent else _digest(job, "trace")[:32]


def _span_id(job: Job, step: str) -> str:
    return _digest(job, step)[:16]


def _digest(job: Job, step: str) -> str:
    return hashlib.sha256(f"{job.seq} {job.created_at!r} {step}".encode()).hexdigest()
