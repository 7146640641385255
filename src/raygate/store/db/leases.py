"""Records which replicas are alive, and which of them owns each lease.

No clocks are compared. Each replica keeps raising its heartbeat counter. If another replica sees that counter stand
still for long enough, it deletes the silent replica's row, and with it that replica's leases.
"""

from dataclasses import dataclass

from sqlalchemy import delete, select, update

from raygate.domain.names import random_name
from raygate.store.db import signals
from raygate.store.db.database import Lease, LeaseLost, Tx
from raygate.store.db.tables import gateway, leases, replicas


@dataclass(frozen=True)
class Replica:
    """One running server process of the gateway."""

    id: str
    heartbeat: int
    locations: dict[str, str]
    """The location that this replica reaches through each back end, by back end."""
    config_problem: str | None = None


def join(tx: Tx, locations: dict[str, str]) -> str:
    """Register a new replica, and return its id."""
    tx.execute(replicas.insert(), {"id": (replica := random_name(12)), "heartbeat": 0, "locations": locations})
    tx.notify(signals.REPLICAS)
    return replica


def renew(tx: Tx, replica: str, locations: dict[str, str], config_problem: str | None = None) -> None:
    """Advance a replica's heartbeat, or raise LeaseLost if another replica has expired it."""
    beat = update(replicas).where(replicas.c.id == replica)
    news = {"locations": locations, "config_problem": config_problem}
    if not tx.execute(beat.values(heartbeat=replicas.c.heartbeat + 1, **news)).rowcount:
        raise LeaseLost


def members(tx: Tx) -> list[Replica]:
    """List the replicas that are registered."""
    return [Replica(**row) for row in tx.execute(select(replicas)).mappings()]


def expire(tx: Tx, seen: Replica) -> None:
    """Remove a replica and its leases, unless its heartbeat has moved since `seen`.

    This waits for that replica's open writes, which lock their leases FOR KEY SHARE.
    """
    tx.execute(delete(replicas).where(replicas.c.id == seen.id, replicas.c.heartbeat == seen.heartbeat))
    tx.notify(signals.REPLICAS)


def leave(tx: Tx, replica: str | None = None) -> None:
    """Remove a replica and its leases. With None, remove all replicas."""
    tx.execute(delete(replicas).where(replicas.c.id == replica) if replica else delete(replicas))
    tx.notify(signals.REPLICAS)


def owners(tx: Tx, name: str | None = None) -> dict[str, str]:
    """Return the replica that owns each lease, by the lease's name. With `name`, look only at that lease."""
    query = select(leases.c.name, leases.c.replica)
    return {row.name: row.replica for row in tx.execute(query.where(leases.c.name == name) if name else query)}


def acquire(tx: Tx, name: str, replica: str) -> Lease | None:
    """Acquire a lease with a new fencing token, or return None if another replica owns it.

    If this replica owned it already, its earlier token stops working.
    """
    own_row = select(replicas.c.id).where(replicas.c.id == replica).with_for_update(read=True, key_share=True)
    if tx.execute(own_row).first() is None:
        raise LeaseLost
    tx.execute(delete(leases).where(leases.c.name == name, leases.c.replica == replica))
    new = tx.inserting(leases).values(name=name, replica=replica, token=random_name(12)).on_conflict_do_nothing()
    token = tx.execute(new.returning(leases.c.token)).scalar()
    return Lease(name, token) if token else None


def release(tx: Tx, name: str, replica: str) -> None:
    """Give up a lease if this replica owns it, and wake the replicas that may want it."""
    tx.execute(delete(leases).where(leases.c.name == name, leases.c.replica == replica))
    tx.notify(signals.keyed(signals.LEASES, name))


def next_term(tx: Tx) -> int:
    """Start a new leader's term, and return its number."""
    term: int = tx.execute(update(gateway).values(term=gateway.c.term + 1).returning(gateway.c.term)).scalar_one()
    return term
