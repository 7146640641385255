"""Making, listing and revoking tokens."""

import secrets
import time
from dataclasses import replace

from pydantic import Field

from raygate.domain.callers import Caller
from raygate.domain.capacity.placement import find_project
from raygate.domain.errors import Conflict, NotFound
from raygate.domain.model import Duration, Model, ShortText
from raygate.domain.names import random_name
from raygate.domain.states import Role
from raygate.domain.views import TokenInfo
from raygate.services.access.access import digest_of
from raygate.services.clock import moment
from raygate.services.gateway import Gateway
from raygate.store import audit, offboardings, tokens
from raygate.store.database import Tx


class TokenRequest(Model):
    user: str = Field(pattern=r"^[\w.@+-]{1,100}$")
    project: ShortText | None = None
    """The caller's by default."""
    role: Role = Role.MEMBER
    expires_in: Duration | None = Field(None, gt=0)


def new_secret() -> str:
    return f"rg_{secrets.token_urlsafe(32)}"


def new_token(secret: str, user: str, project: str, role: Role, lifetime: float | None = None) -> tokens.Token:
    now = time.time()
    return tokens.Token(
        id=random_name(10),
        digest=digest_of(secret),
        user=user,
        project=project,
        role=role,
        created_at=now,
        expires_at=now + lifetime if lifetime else None,
    )


async def create(gateway: Gateway, caller: Caller, request: TokenRequest) -> TokenInfo:
    caller.require(Role.ADMIN, "make tokens")
    project = request.project or caller.project
    if project != caller.project or request.role is Role.OPERATOR:
        caller.require(Role.OPERATOR, "make an operator's token, or one for another project,")
    find_project(gateway.config, project)
    secret = new_secret()
    token = new_token(secret, request.user, project, request.role, request.expires_in)

    def store(tx: Tx) -> None:
        if offboardings.bars(tx, token.user):
            raise Conflict(f"{token.user} was offboarded; an operator can undo that with `raygate user restore`")
        offboardings.remove(tx, token.user, project)
        tokens.add(tx, token)
        audit.record(tx, replace(caller, project=project), "token.create", f"{token.id} ({token.role} {token.user})")

    await gateway.db.write(store)
    return replace(_info(token), token=secret)


async def every(gateway: Gateway, caller: Caller, all_projects: bool = False) -> list[TokenInfo]:
    caller.require(Role.ADMIN, "list tokens")
    return [_info(token) for token in await gateway.db.read(tokens.unrevoked, caller.scope(all_projects))]


async def revoke(gateway: Gateway, caller: Caller, token_id: str) -> None:
    caller.require(Role.ADMIN, "revoke tokens")

    def store(tx: Tx) -> None:
        token = next(iter(tokens.by_ids(tx, [token_id])), None)
        if not token or token.revoked_at or (token.project != caller.project and caller.role is not Role.OPERATOR):
            raise NotFound("no token has that id; `raygate token ls` lists them")
        caller.require(token.role, "revoke this token")
        tokens.revoke(tx, token.id)
        audit.record(tx, replace(caller, project=token.project), "token.revoke", f"{token.id} ({token.user})")

    await gateway.db.write(store)
    gateway.access.clear_cache()


def _info(token: tokens.Token) -> TokenInfo:
    return TokenInfo(
        id=token.id,
        user=token.user,
        project=token.project,
        role=token.role,
        created_at=moment(token.created_at),
        expires_at=moment(token.expires_at),
    )
