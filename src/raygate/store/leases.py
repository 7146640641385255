"""Which replicas are alive, and which of them holds each lease.

No clocks are compared. A replica keeps raising its heartbeat. Another that sees it stand still for long enough
removes its row, and its leases go with that.
"""

from dataclasses import dataclass

from sqlalchemy import delete, select, update

from raygate.domain.names import random_name
from raygate.store import signals
from raygate.store.database import Lease, LeaseLost, Tx
from raygate.store.tables import gateway, leases, replicas


@dataclass(frozen=True)
class Replica:
    id: str
    heartbeat: int
    locations: dict[str, str]
    """By back end: the place that this replica reaches through it."""


def join(tx: Tx, locations: dict[str, str]) -> str:
    """Returns the new replica's id."""
    tx.execute(replicas.insert(), {"id": (replica := random_name(12)), "heartbeat": 0, "locations": locations})
    tx.notify(signals.REPLICAS)
    return replica


def renew(tx: Tx, replica: str, locations: dict[str, str]) -> None:
    """Raises LeaseLost if it has been taken for dead."""
    beat = update(replicas).where(replicas.c.id == replica)
    if not tx.execute(beat.values(heartbeat=replicas.c.heartbeat + 1, locations=locations)).rowcount:
        raise LeaseLost


def members(tx: Tx) -> list[Replica]:
    return [Replica(**row) for row in tx.execute(select(replicas)).mappings()]


def expire(tx: Tx, seen: Replica) -> None:
    """Remove it unless its heartbeat has moved. This waits for its writes, which hold their leases FOR KEY SHARE."""
    tx.execute(delete(replicas).where(replicas.c.id == seen.id, replicas.c.heartbeat == seen.heartbeat))
    tx.notify(signals.REPLICAS)


def leave(tx: Tx, replica: str | None = None) -> None:
    """Without a replica, all of them."""
    tx.execute(delete(replicas).where(replicas.c.id == replica) if replica else delete(replicas))
    tx.notify(signals.REPLICAS)


def holders(tx: Tx, name: str | None = None) -> dict[str, str]:
    """By name: the replica that holds that lease, or each lease."""
    query = select(leases.c.name, leases.c.replica)
    return {row.name: row.replica for row in tx.execute(query.where(leases.c.name == name) if name else query)}


def acquire(tx: Tx, name: str, replica: str) -> Lease | None:
    """None if another replica holds it. Any earlier lease of this replica on that name ends."""
    own_row = select(replicas.c.id).where(replicas.c.id == replica).with_for_update(read=True, key_share=True)
    if tx.execute(own_row).first() is None:
        raise LeaseLost
    tx.execute(delete(leases).where(leases.c.name == name, leases.c.replica == replica))
    new = tx.inserting(leases).values(name=name, replica=replica, token=random_name(12)).on_conflict_do_nothing()
    token = tx.execute(new.returning(leases.c.token)).scalar()
    return Lease(name, token) if token else None


def release(tx: Tx, name: str, replica: str) -> None:
    tx.execute(delete(leases).where(leases.c.name == name, leases.c.replica == replica))
    tx.notify(signals.keyed(signals.LEASES, name))


def next_term(tx: Tx) -> int:
    """Count one more leader."""
    term: int = tx.execute(update(gateway).values(term=gateway.c.term + 1).returning(gateway.c.term)).scalar_one()
    return term
