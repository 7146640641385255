"""Tokens, stored as digests. A revoked one keeps its row, so that it can never come back."""

import time
from dataclasses import asdict, dataclass

from sqlalchemy import bindparam, select, update

from raygate.domain.states import Role
from raygate.store import signals
from raygate.store.database import Tx
from raygate.store.tables import tokens

_BY_DIGEST = select(tokens).where(tokens.c.digest == bindparam("digest"))


@dataclass(frozen=True, kw_only=True)
class Token:
    id: str
    digest: str
    user: str
    project: str
    role: Role
    created_at: float
    expires_at: float | None = None
    revoked_at: float | None = None

    def valid_at(self, moment: float) -> bool:
        return self.revoked_at is None and (self.expires_at is None or moment < self.expires_at)


def add(tx: Tx, token: Token) -> None:
    tx.execute(tx.inserting(tokens).on_conflict_do_nothing(index_elements=["digest"]), asdict(token))


def by_digest(tx: Tx, digest: str) -> Token | None:
    row = tx.execute(_BY_DIGEST, {"digest": digest}).mappings().first()
    return Token(**row) if row else None


def by_ids(tx: Tx, ids: list[str]) -> list[Token]:
    return [Token(**row) for row in tx.execute(select(tokens).where(tokens.c.id.in_(ids))).mappings()]


def unrevoked(tx: Tx, project: str | None) -> list[Token]:
    query = select(tokens).where(tokens.c.revoked_at.is_(None)).order_by(tokens.c.created_at)
    return [
        Token(**row) for row in tx.execute(query.where(tokens.c.project == project) if project else query).mappings()
    ]


def revoke(tx: Tx, token_id: str) -> None:
    tx.execute(update(tokens).where(tokens.c.id == token_id).values(revoked_at=time.time()))
    tx.notify(signals.TOKENS)
