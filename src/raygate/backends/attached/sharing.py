"""Which projects an attached cluster serves. Any job on it can read the code and the secrets of any other."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from raygate.domain.config import Config
from raygate.domain.configuration.loading import is_implicit

if TYPE_CHECKING:
    from raygate.backends.attached.config import AttachedConfig

Aliases = Mapping[str, "AttachedConfig"]
"""The back ends that name one and the same cluster, by name."""


def served(config: Config, aliases: Aliases) -> list[str]:
    """Return the projects that an attached cluster serves.

    They are those that its back ends list and, for a back end that lists none, those whose queues lead to it. The
    project `default` always exists, so unless it is configured it counts only when there is no other.
    """
    named = {project for entry in aliases.values() for project in entry.projects}
    found = {project for name, entry in aliases.items() if not entry.projects for project in _led_to(config, name)}
    return sorted(named | {project for project in found if not is_implicit(config, project)} or found)


def problem(config: Config, name: str, aliases: Aliases) -> str | None:
    """Return why back end `name` would be shared more widely than it says, if it would."""
    entry, projects = aliases[name], served(config, aliases)
    others = [other for other in aliases if other != name]
    same = f"it is the same cluster as back end {', '.join(others)}, so " if others else ""
    if any(aliases[other].user != entry.user for other in others):
        return f"{same}each needs the same `user`"
    if len(projects) > 1 and set(entry.projects) != set(projects):
        listed = ", ".join(projects)
        return (
            f"{same}projects {listed} would share one attached cluster, and could read each other's code "
            f"and secrets. To allow that, add `projects: [{listed}]` to this back end in the server's file. "
            f"To keep it for one project, name only that one, as in `projects: [{projects[-1]}]`"
        )
    return None


def _led_to(config: Config, backend: str) -> list[str]:
    """Return the projects that have a queue and a profile for one of the back end's flavors."""
    flavors = {name for name, flavor in config.flavors.items() if flavor.backend == backend}
    return [
        name
        for name, project in config.projects.items()
        if any(
            flavors & config.queues[queue].quota.keys() & set(config.profiles[profile].flavors or flavors)
            for queue in project.queues
            for profile in project.profiles
        )
    ]
