"""Which roles a user has now."""

import time

from raygate.domain.callers import Caller
from raygate.domain.capacity.placement import find_project
from raygate.domain.config import Config
from raygate.domain.errors import Forbidden, Unauthenticated
from raygate.domain.quantities import format_duration
from raygate.domain.states import Role
from raygate.store import offboardings, people, tokens
from raygate.store.database import Tx
from raygate.store.people import Person


def has_access(tx: Tx, config: Config, user: str, project: str) -> bool:
    """Whether the user may still submit jobs in the project, so that work may be started in their name.

    For a person or a CI system it follows the grants, and holds while they have no token or the provider is down.
    """
    if project not in config.projects:
        return False
    roles = [(token.project, token.role) for token in tokens.valid_of_user(tx, user) if not token.sign_in]
    if config.sso and not offboardings.bars(tx, user):
        roles += [(grant.project, grant.role) for grant in config.sso.grants if not grant.group and grant.user == user]
        roles += granted_to(config, people.get(tx, user)).items()
    return any(role is Role.OPERATOR or (where == project and role.covers(Role.MEMBER)) for where, role in roles)


def granted_to(config: Config, person: Person | None) -> dict[str, Role]:
    """A person's roles by project, on the provider's last word however old that is."""
    if not (config.sso and person and person.claims and person.issuer == config.sso.issuer):
        return {}
    return config.sso.roles_of_person(person.claims)


def roles_of(config: Config, person: Person | None) -> dict[str, Role]:
    """A person's roles by project. Raises Unauthenticated if they have none, or must sign in again."""
    sso = config.sso
    if not (sso and person and person.claims and person.issuer == sso.issuer):
        raise Unauthenticated("this sign-in has ended; sign in again")
    if time.time() > person.confirmed_at + sso.session_lifetime:
        waited = format_duration(sso.session_lifetime)
        raise Unauthenticated(f"the provider has not confirmed {person.user} for {waited}; sign in again")
    if not (roles := sso.roles_of_person(person.claims)):
        raise Unauthenticated(sso.no_grant(person.user))
    return roles


def caller_for(config: Config, person: Person | None, project: str | None, token_id: str = "") -> Caller:
    """A person as a caller in `project`, or else in their default one."""
    roles = roles_of(config, person)
    assert person
    project = project or next(iter(roles))
    if Role.OPERATOR in roles.values():
        find_project(config, project, for_operator=True)
        role = Role.OPERATOR
    elif project in roles:
        role = roles[project]
    else:
        raise Forbidden(
            f"{person.user} has no role in project {project[:60]}, only in {', '.join(roles)}; "
            "`raygate project use NAME` chooses one"
        )
    return Caller(token_id=token_id, user=person.user, project=project, role=role, granted=roles)
