"""A project's secrets, and its users' personal ones. Their values go to jobs, and to no reply."""

from collections.abc import Collection

from raygate.domain.callers import Caller
from raygate.domain.errors import Invalid, NotFound, TooLarge, unknown
from raygate.domain.jobs.records import Job
from raygate.domain.states import Role
from raygate.domain.views import SecretInfo
from raygate.services.clock import moment
from raygate.services.gateway import Gateway
from raygate.store import audit, secrets
from raygate.store.database import Tx

_LARGEST = 32 * 2**10


async def put(gateway: Gateway, caller: Caller, name: str, value: str, *, mine: bool = False) -> str | None:
    """Returns the other user whose value it has replaced, if any."""
    caller.require(Role.MEMBER, "set secrets")
    if not value.strip():
        raise Invalid("the secret's value is empty")
    if len(value.encode()) > _LARGEST:
        raise TooLarge("a secret may hold 32Ki at most")

    def store(tx: Tx) -> str | None:
        before = None
        if mine:
            secrets.put_personal(tx, caller.project, caller.user, name, gateway.vault.seal(value))
        else:
            before = secrets.put(tx, caller.project, name, gateway.vault.seal(value), caller.user)
        return audit.record_over(tx, caller, "secret.set", f"{name} (personal)" if mine else name, before)

    return await gateway.db.write(store)


async def every(gateway: Gateway, caller: Caller) -> list[SecretInfo]:
    """The project's secrets, and then the caller's personal ones."""
    shared = await gateway.db.read(secrets.of_project, caller.project)
    own = await gateway.db.read(secrets.of_user, caller.project, caller.user)
    return [
        *(SecretInfo(name=row.name, updated_by=row.updated_by, updated_at=moment(row.updated_at)) for row in shared),
        *(SecretInfo(name=row.name, updated_by=row.user, updated_at=moment(row.updated_at), mine=True) for row in own),
    ]


async def remove(gateway: Gateway, caller: Caller, name: str) -> str | None:
    """Returns the other user who had set it, if any."""
    caller.require(Role.MEMBER, "remove secrets")

    def store(tx: Tx) -> str | None:
        if (before := secrets.remove(tx, caller.project, name)) is None:
            if any(row.name == name for row in secrets.of_user(tx, caller.project, caller.user)):
                raise NotFound(f"the project has no secret {name}; `raygate secret rm --mine {name}` removes yours")
            raise NotFound(unknown("secret", name, (row.name for row in secrets.of_project(tx, caller.project))))
        return audit.record_over(tx, caller, "secret.remove", name, before)

    return await gateway.db.write(store)


async def remove_mine(gateway: Gateway, caller: Caller, name: str) -> None:
    caller.require(Role.MEMBER, "remove secrets")

    def store(tx: Tx) -> None:
        if not secrets.remove_personal(tx, caller.project, caller.user, name):
            own = secrets.of_user(tx, caller.project, caller.user)
            raise NotFound(unknown("personal secret", name, (row.name for row in own)))
        audit.record(tx, caller, "secret.remove", f"{name} (personal)")

    await gateway.db.write(store)


def sealed_for_job(tx: Tx, gateway: Gateway, job: Job) -> dict[str, str]:
    """A guest's job runs another project's code, which gets none of the user's personal secrets."""
    return sealed_for(tx, gateway, job.owner, job.spec.secrets, None if job.is_guest else job.user)


def sealed_for(
    tx: Tx, gateway: Gateway, project: str, names: Collection[str], user: str | None = None
) -> dict[str, str]:
    """The named secrets and those that the project gives to everything. Raises Invalid if one is not set.

    A personal secret of `user` goes before the project's.
    """
    settings = gateway.config.projects.get(project)
    wanted = [*(settings.secrets if settings else ()), *names]
    stored = {row.name: row.sealed for row in secrets.of_project(tx, project)} if wanted else {}
    if wanted and user:
        stored |= {row.name: row.sealed for row in secrets.of_user(tx, project, user)}
    for name in wanted:
        if name not in stored:
            raise Invalid(f"{unknown('secret', name, stored)} (`raygate secret set {name}` would set it)")
    return {name: stored[name] for name in wanted}
