"""The most that each queue used, ran and kept waiting, slot by slot."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from sqlalchemy import delete, select

from raygate.store.db.database import Tx
from raygate.store.db.tables import queue_samples as samples


@dataclass(frozen=True, kw_only=True)
class Sample:
    slot: int
    """The start of the time slot, in seconds since the epoch."""
    queue: str
    waiting: int
    running: int
    used: dict[str, float]
    """The peak use, by FLAVOR/RESOURCE."""


def since(tx: Tx, slot: int, queues: Iterable[str]) -> list[Sample]:
    query = select(samples).where(samples.c.slot >= slot, samples.c.queue.in_(queues)).order_by(samples.c.slot)
    return [Sample(**row) for row in tx.execute(query).mappings()]


def put(tx: Tx, changed: Iterable[Sample], keep_from: int) -> None:
    for sample in changed:
        tx.upsert(samples, **asdict(sample))
    tx.execute(delete(samples).where(samples.c.slot < keep_from))
