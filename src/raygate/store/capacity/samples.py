"""Each queue's peak quota usage, running jobs and waiting jobs, for each slot of time."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from sqlalchemy import delete, select

from raygate.store.db.database import Tx
from raygate.store.db.tables import queue_samples as samples


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One queue's peaks during one slot of time."""

    slot: int
    """The start of the time slot, in seconds since the epoch."""
    queue: str
    waiting: int
    running: int
    used: dict[str, float]
    """The most quota that was in use, by FLAVOR/RESOURCE."""


def since(tx: Tx, slot: int, queues: Iterable[str]) -> list[Sample]:
    """Return these queues' samples from `slot` on, oldest first."""
    query = select(samples).where(samples.c.slot >= slot, samples.c.queue.in_(queues)).order_by(samples.c.slot)
    return [Sample(**row) for row in tx.execute(query).mappings()]


def put(tx: Tx, changed: Iterable[Sample], keep_from: int) -> None:
    """Store the changed samples, and delete those of slots before `keep_from`."""
    for sample in changed:
        tx.upsert(samples, **asdict(sample))
    tx.execute(delete(samples).where(samples.c.slot < keep_from))
