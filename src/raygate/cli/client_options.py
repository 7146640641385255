"""The flags of `raygate login` that give a client's settings."""

import functools
from typing import Any

import click

from raygate.cli.connection import Command
from raygate.cli.jobs.job_options import parse_pairs


def _parse_headers(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if not all(":" in value for value in values):
        raise click.BadParameter("write it as 'NAME: VALUE'")
    return {name.strip(): text for name, _, text in (value.partition(":") for value in values)}


def client_options(command: Command) -> Command:
    """Add the flags for a client's settings to a command, and pass them to it together as `settings`."""

    @click.option(
        "--header",
        "headers",
        metavar="'NAME: VALUE'",
        multiple=True,
        callback=_parse_headers,
        help="A header for every request, such as a proxy's own Authorization. Repeatable.",
    )
    @click.option(
        "--cookie",
        "cookies",
        metavar="NAME=VALUE",
        multiple=True,
        callback=parse_pairs,
        help="A cookie for every request. Repeatable.",
    )
    @click.option(
        "--metadata", metavar="KEY=VALUE", multiple=True, callback=parse_pairs, help="A note for every job. Repeatable."
    )
    @click.option(
        "--verify/--no-verify",
        default=None,
        help="Without verifying the certificate, anyone on the way can read the token. Prefer --ca-file.",
    )
    @functools.wraps(command)
    def with_settings(**arguments: Any) -> None:
        settings = {key: arguments.pop(key) for key in ("headers", "cookies", "metadata", "verify")}
        command(settings=settings, **arguments)

    return with_settings
