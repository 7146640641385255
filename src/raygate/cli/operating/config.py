"""raygate config."""

import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from raygate.cli.connection import with_client
from raygate.cli.output import json_option, moment, print_json, print_table, printable, remark
from raygate.domain.errors import Invalid

if TYPE_CHECKING:
    from raygate.domain.configuration.views import ConfigChange
    from raygate.sdk.client import Client

_file_argument = click.argument("file", type=click.File("rb"))


@click.group()
def config() -> None:
    """Check a configuration, or store one for all replicas. For operators."""


@config.command()
@_file_argument
def check(file: IO[bytes]) -> None:
    """Say whether a server would take FILE. It needs no server."""
    from raygate.backends.local.confinement.checks import check_confinement
    from raygate.domain.capacity.backend_config import Machine
    from raygate.domain.configuration.loading import load_config

    # The server's machine gives only defaults, and no mistake depends on those.
    machine = Machine(cpu=1, memory=2**30, gpus=(), python=f"{sys.version_info.major}.{sys.version_info.minor}")
    check_confinement(load_config(_read(file), machine, file.name), None, Path(file.name))
    remark(f"{file.name} is valid")


@config.command()
@_file_argument
@with_client
def diff(client: "Client", file: IO[bytes]) -> None:
    """Say what FILE would change, and which waiting jobs would no longer fit."""
    _print_change(client.apply_config(_read(file), dry_run=True))


@config.command()
@_file_argument
@with_client
def apply(client: "Client", file: IO[bytes]) -> None:
    """Check FILE and store it. Every replica then follows it, and not its own file."""
    _print_change(change := client.apply_config(_read(file)))
    remark(f"stored as version {change.version}" if change.version else "it is stored already")


@config.command()
@with_client
def reset(client: "Client") -> None:
    """Drop the stored configuration, so that each server follows its own file again."""
    _print_change(client.apply_config(None))


@config.command()
@click.option("--version", type=click.IntRange(1), metavar="N", help="An earlier version.")
@with_client
def show(client: "Client", version: int | None) -> None:
    """Print the configuration, as `apply` takes it."""
    import yaml

    info = client.config(version)
    click.echo(f"# Version {info.version}" if info.version else "# None is stored. This is the server's file.")
    click.echo(yaml.safe_dump(info.content, sort_keys=False, allow_unicode=True), nl=False)
    warn_of_old_settings(client)


@config.command()
@json_option
@with_client
def history(client: "Client", as_json: bool) -> None:
    """List the stored versions."""
    versions = client.config_history()
    if as_json:
        print_json(versions)
        return
    rows = ([each.version, moment(each.at), each.user, each.summary] for each in versions)
    print_table(["VERSION", "APPLIED", "BY", "CHANGED"], rows, empty="none is stored")
    warn_of_old_settings(client)


def warn_of_old_settings(client: "Client") -> None:
    """Warn if the gateway refused a change of its configuration, and still runs with the old one."""
    if problem := client.me().config_problem:
        remark(f"a change of the configuration was refused, and the old settings stay: {problem}")


def _read(file: IO[bytes]) -> dict[str, Any]:
    from raygate.domain.yaml_files import load_mapping

    # An empty file is far more likely a failed save than meant to drop every queue and project.
    if not (content := file.read()).strip():
        raise Invalid(f"{file.name} is empty; for the defaults, write {{}} in it")
    return load_mapping(content, file.name)


def _print_change(change: "ConfigChange") -> None:
    for line in change.changes or ["no setting changes"]:
        click.echo(printable(line))
    if change.misfits:
        click.echo("\nThese waiting jobs cannot start under it:")
        rows = ([each.project, each.job, each.count, each.reason] for each in change.misfits)
        print_table(["PROJECT", "FIRST JOB", "JOBS", "REASON"], rows)
