"""Resolves job ids as people type them: whole, as a generated id's start, or `last`. The SDK takes only whole ones."""

import sys
from typing import TYPE_CHECKING, Any

import click

from raygate.cli.output import printable, remark
from raygate.domain.errors import Invalid

if TYPE_CHECKING:
    from raygate.sdk.client import Client

_ONE_ID = ("job_id", "first", "second", "group", "from_job")
_SEVERAL_IDS = ("after", "after_any", "after_failure")

# A command that is not listed here asks before it takes a shorthand, so a new one is safe by default.
_ONLY_SHOW = {"ls", "status", "logs", "top", "stack", "diff", "dashboard", "storage ls", "file ls"}
_TAKE_LAST = _ONLY_SHOW | {"wait", "result", "code", "storage get", "run", "rerun", "program run"}


def resolve(client: "Client", typed: str) -> str:
    """Return the id of the job that the user means by `typed`, or `typed` itself if there is none.

    A command that could do harm asks first at a terminal, and elsewhere takes only whole ids.
    """
    found = client.ids_like(typed)
    if len(found) > 1:
        raise Invalid(f"{typed[:200]} is the start of several ids, such as {', '.join(found)}; type more of it")
    if not found or found[0] == typed:
        return typed
    [job_id], command = found, _command_name(click.get_current_context())
    if command in (_TAKE_LAST if typed == "last" else _ONLY_SHOW):
        remark(f"{typed} is job {job_id}")
    elif sys.stdin.isatty() and sys.stderr.isatty():
        click.confirm(printable(f"Do you mean job {job_id} by {typed}?"), abort=True, err=True)
    else:
        remark(f"if you mean job {job_id} by {typed}, give its whole id: `{command}` does not guess")
        return typed
    return job_id


def resolve_all(client: "Client", arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a command's arguments, with `resolve` applied to those that name jobs."""
    resolved = dict(arguments)
    for name, value in arguments.items():
        if name in _ONE_ID and value:
            resolved[name] = resolve(client, value)
        elif name in _SEVERAL_IDS and value and isinstance(value, tuple):
            resolved[name] = [resolve(client, each) for each in value]
    return resolved


def _command_name(context: click.Context) -> str:
    return context.command_path.removeprefix(f"{context.find_root().command_path} ")
