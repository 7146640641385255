"""Ids as people type them: whole, as a unique prefix, or as `last`. The API and the SDK take only whole ones."""

from typing import TYPE_CHECKING, Any

from raygate.cli.output import remark
from raygate.domain.errors import Invalid

if TYPE_CHECKING:
    from raygate.sdk.client import Client

_ONE_ID = ("job_id", "first", "second", "group", "from_job")
_SEVERAL_IDS = ("after", "after_any", "after_failure")


def resolve(client: "Client", typed: str) -> str:
    """Return the id that is meant, or `typed` if no job fits."""
    found = client.ids_like(typed)
    if len(found) > 1:
        raise Invalid(f"{typed[:200]} is the start of several ids, such as {', '.join(found)}; type more of it")
    if found and found[0] != typed:
        remark(f"{typed} is job {found[0]}")
    return found[0] if found else typed


def resolve_all(client: "Client", arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a command's arguments with those resolved that name jobs."""
    resolved = dict(arguments)
    for name, value in arguments.items():
        if name in _ONE_ID and value:
            resolved[name] = resolve(client, value)
        elif name in _SEVERAL_IDS and value and isinstance(value, tuple):
            resolved[name] = [resolve(client, each) for each in value]
    return resolved
