"""The one row that identifies the gateway, which all its replicas share."""

from sqlalchemy import select

from raygate.store.db.database import Tx
from raygate.store.db.tables import gateway


def get(tx: Tx) -> tuple[str, str] | None:
    """Return the gateway's id and a value that is encrypted with its key, or None before its first start."""
    row = tx.execute(select(gateway.c.id, gateway.c.sealed)).first()
    return (row.id, row.sealed) if row else None


def create(tx: Tx, gateway_id: str, sealed: str) -> None:
    tx.execute(gateway.insert().values(id=gateway_id, sealed=sealed, term=0))
