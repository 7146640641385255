"""Ends a person's access. It is in the core so that an offboarding is complete whichever features run."""

from sqlalchemy import delete

from raygate.store.access import people, tokens
from raygate.store.db.database import Tx
from raygate.store.db.tables import sign_ins


def sign_out_everywhere(tx: Tx, user: str) -> None:
    """End a person's browser sessions, their terminals' sign-ins, and all tokens that came from those."""
    people.lock(tx, user)
    tx.execute(delete(sign_ins).filter_by(user=user))
    tokens.revoke_of_person(tx, user)


def forget_claims(tx: Tx, user: str) -> None:
    """Take a person's access away until they sign in again."""
    sign_out_everywhere(tx, user)
    people.change(tx, user, claims=None, sealed=None)
