"""Begins and ends browser sessions. A session stands for a token, but opens only the web pages and not the API."""

import contextlib
import secrets

from raygate.domain.access.callers import Caller
from raygate.domain.errors import Forbidden, Unauthenticated
from raygate.services.authentication.access import digest_of
from raygate.services.authentication.membership import roles_of
from raygate.services.gateway import Gateway
from raygate.store.access import sessions
from raygate.store.db.database import Tx

SESSION_SECONDS = 7 * 86400
LINK_SECONDS = 15 * 60


async def make_link(gateway: Gateway, caller: Caller) -> str:
    """Return the code of a one-time link that logs a browser in as the caller."""
    return await gateway.db.write(add, caller.token_id, is_link=True)


async def begin(gateway: Gateway, token: str) -> str:
    """Check a token, and return the secret of a new session for it."""
    caller = await gateway.access.authenticate(token)
    return await gateway.db.write(add, caller.token_id, is_link=False)


async def begin_by_link(gateway: Gateway, code: str) -> str:
    """Spend the code of a one-time link, and return the secret of a new session."""

    def store(tx: Tx) -> str:
        token_id = sessions.spend_link(tx, digest_of(code))
        if token_id is None:
            raise Unauthenticated("this link was used already, or has expired; `raygate up` prints a new one")
        return add(tx, token_id, is_link=False)

    return await gateway.db.write(store)


async def caller_of(gateway: Gateway, session: str, project: str | None) -> Caller:
    """Return the caller that a session stands for, in `project` or else in its default one."""
    token = await gateway.db.read(sessions.token_of, digest_of(session))
    if token is None:
        raise Unauthenticated("your session has ended; sign in again")
    await gateway.access.look_for(project)
    if token.person and not project:
        with contextlib.suppress(Forbidden):
            return gateway.access.caller_of(token, None)
        # They have lost the project that they signed in to, and a page shows which one it is in.
        project = next(iter(roles_of(gateway.config, token.person)))
    return gateway.access.caller_of(token, project)


async def end(gateway: Gateway, session: str) -> None:
    await gateway.db.write(sessions.remove, digest_of(session))


def add(tx: Tx, token_id: str, *, is_link: bool) -> str:
    """Store a new session or one-time link for a token, and return its secret. Only the secret's digest is stored."""
    secret = secrets.token_urlsafe(24)
    sessions.add(tx, digest_of(secret), token_id, LINK_SECONDS if is_link else SESSION_SECONDS, is_link=is_link)
    return secret
