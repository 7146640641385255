"""The gateway's one row: its identity, and which replica leads.

No clocks are compared. The leader keeps raising `heartbeat`; a replica that sees it stand still for long enough
starts the next term.
"""

from typing import NamedTuple

from sqlalchemy import select, update

from raygate.store.database import Tx
from raygate.store.tables import gateway


class Lease(NamedTuple):
    term: int
    heartbeat: int | None
    """None while nobody leads."""


def identity(tx: Tx) -> tuple[str, str] | None:
    """The gateway's id, and a value sealed with its key."""
    row = tx.execute(select(gateway.c.id, gateway.c.sealed)).first()
    return (row.id, row.sealed) if row else None


def set_identity(tx: Tx, gateway_id: str, sealed: str) -> None:
    tx.execute(gateway.insert().values(id=gateway_id, sealed=sealed, term=0))


def current(tx: Tx) -> Lease:
    return Lease(*tx.execute(select(gateway.c.term, gateway.c.heartbeat)).one())


def take_over(tx: Tx, seen: Lease) -> int | None:
    """The new term, unless the lease has moved since it was `seen`."""
    # FOR UPDATE waits for the old leader's writes, which hold this row FOR KEY SHARE.
    if Lease(*tx.execute(select(gateway.c.term, gateway.c.heartbeat).with_for_update()).one()) != seen:
        return None
    tx.execute(update(gateway).values(term=seen.term + 1, heartbeat=0))
    return seen.term + 1


def renew(tx: Tx) -> None:
    tx.execute(update(gateway).values(heartbeat=gateway.c.heartbeat + 1))


def release(tx: Tx) -> None:
    tx.execute(update(gateway).values(heartbeat=None))
