"""The gateway's one row, which all replicas share."""

from sqlalchemy import select

from raygate.store.db.database import Tx
from raygate.store.db.tables import gateway


def get(tx: Tx) -> tuple[str, str] | None:
    """The gateway's id, and a value sealed with its key."""
    row = tx.execute(select(gateway.c.id, gateway.c.sealed)).first()
    return (row.id, row.sealed) if row else None


def create(tx: Tx, gateway_id: str, sealed: str) -> None:
    tx.execute(gateway.insert().values(id=gateway_id, sealed=sealed, term=0))
