"""Checks a job's pip and uv requirements against a project's allow-list."""

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from raygate.domain.environments.requirements import logical_lines
from raygate.domain.environments.runtime_env import RuntimeEnv
from raygate.domain.errors import Invalid


def check_requirement(line: str) -> str:
    """Return an entry of a project's allow-list, or raise ValueError if it is not a name with optional versions."""
    if _plain(line) is None:
        raise ValueError(f"{line[:100]!r} is not a name with optional versions, such as numpy>=2,<3")
    return line


def check_dependencies(env: RuntimeEnv, allowed: list[str] | None) -> None:
    """Raise Invalid if a job's requirements go beyond the project's allow-list. With None, anything is allowed."""
    if allowed is None:
        return
    given = env.get("pip") or env.get("uv") or []
    if env.get("conda") or (isinstance(given, dict) and any(key.endswith("install_options") for key in given)):
        raise Invalid("the project limits dependencies, so it takes only a plain list under pip or uv")
    ranges = {canonicalize_name(entry.name): entry.specifier for entry in map(Requirement, allowed)}
    for line in logical_lines(given["packages"] if isinstance(given, dict) else given):
        wanted = _plain(line)
        if wanted is None or canonicalize_name(wanted.name) not in ranges:
            name = wanted.name if wanted else "a URL, a path or an option"  # Those may contain credentials.
            raise Invalid(f"{name[:100]} is not among the project's dependencies ({', '.join(allowed) or 'none'})")
        versions = ranges[canonicalize_name(wanted.name)]
        if versions and not _pinned_within(wanted.specifier, versions):
            raise Invalid(f"the project allows {wanted.name}{versions}; pin one such version with ==")


def _plain(line: str) -> Requirement | None:
    """Parse a requirement that names a package, or return None for a URL, a path or an option."""
    try:
        requirement = Requirement(line)
    except (InvalidRequirement, RecursionError):
        return None
    return None if requirement.url else requirement


def _pinned_within(wanted: SpecifierSet, allowed: SpecifierSet) -> bool:
    """Return whether `wanted` pins, with ==, a version that `allowed` contains."""
    try:
        return any(part.operator == "==" and Version(part.version) in allowed for part in wanted)
    except InvalidVersion:  # A wildcard.
        return False
