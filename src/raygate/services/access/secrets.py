"""A project's secrets. Their values go to its jobs, and to no reply."""

from collections.abc import Collection

from raygate.domain.callers import Caller
from raygate.domain.errors import Invalid, NotFound, TooLarge, unknown
from raygate.domain.states import Role
from raygate.domain.views import SecretInfo
from raygate.services.clock import moment
from raygate.services.gateway import Gateway
from raygate.store import audit, secrets
from raygate.store.database import Tx

_LARGEST = 32 * 2**10


async def put(gateway: Gateway, caller: Caller, name: str, value: str) -> None:
    caller.require(Role.MEMBER, "set secrets")
    if not value.strip():
        raise Invalid("the secret's value is empty")
    if len(value.encode()) > _LARGEST:
        raise TooLarge("a secret may hold 32Ki at most")

    def store(tx: Tx) -> None:
        secrets.put(tx, caller.project, name, gateway.vault.seal(value), caller.user)
        audit.record(tx, caller, "secret.set", name)

    await gateway.db.write(store)


async def every(gateway: Gateway, caller: Caller) -> list[SecretInfo]:
    rows = await gateway.db.read(secrets.of_project, caller.project)
    return [SecretInfo(name=row.name, updated_by=row.updated_by, updated_at=moment(row.updated_at)) for row in rows]


async def remove(gateway: Gateway, caller: Caller, name: str) -> None:
    caller.require(Role.MEMBER, "remove secrets")

    def store(tx: Tx) -> None:
        if not secrets.remove(tx, caller.project, name):
            raise NotFound(unknown("secret", name, (row.name for row in secrets.of_project(tx, caller.project))))
        audit.record(tx, caller, "secret.remove", name)

    await gateway.db.write(store)


def sealed_for(tx: Tx, gateway: Gateway, project: str, names: Collection[str]) -> dict[str, str]:
    """The named secrets and those that the project gives to everything. Raises Invalid if one is not set."""
    settings = gateway.config.projects.get(project)
    wanted = [*(settings.secrets if settings else ()), *names]
    stored = {row.name: row.sealed for row in secrets.of_project(tx, project)} if wanted else {}
    for name in wanted:
        if name not in stored:
            raise Invalid(f"{unknown('secret', name, stored)} (`raygate secret set {name}` would set it)")
    return {name: stored[name] for name in wanted}
