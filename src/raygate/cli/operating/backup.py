"""raygate backup and restore. They work on a server's storage itself, and take the server's own options."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import click

from raygate.cli.operating.embedded import config_file
from raygate.cli.operating.server import server
from raygate.cli.output import remark
from raygate.domain.errors import missing_extra
from raygate.sdk.login.gateway import home

STORAGE_OPTIONS = [option for option in server.params if option.name in ("config", "data_dir", "database")]


def _command(function: Callable[..., None]) -> click.Command:
    folder = click.Argument(["folder"], type=click.Path(file_okay=False, path_type=Path))
    return click.command(params=[folder, *STORAGE_OPTIONS])(function)


@_command
def backup(folder: Path, config: Path | None, data_dir: Path | None, database: str | None) -> None:
    """Copy all that a gateway has stored to a new FOLDER.

    Give it the options that the server has; the server may be running. Keep the folder private: it holds the
    encryption key, unless server.key_file keeps that elsewhere.
    """
    remark(f"backed up to {folder}, with {_copy(folder, config, data_dir, database, restoring=False)}")


@_command
def restore(folder: Path, config: Path | None, data_dir: Path | None, database: str | None) -> None:
    """Fill a new gateway's storage from a backup, or from a stopped gateway's data FOLDER.

    Give it the options that the new server will have. They may name other kinds of storage, which is how a gateway
    moves to PostgreSQL and S3. The old gateway must not run again.
    """
    remark(f"restored from {folder}, with {_copy(folder, config, data_dir, database, restoring=True)}")
    remark(
        "every queue is held, since a waiting job may have run after the backup; "
        "see `raygate ls -A` and `raygate queue resume`"
    )


def _copy(folder: Path, config: Path | None, data_dir: Path | None, database: str | None, restoring: bool) -> str:
    try:
        from raygate.server import backup, settings
    except ModuleNotFoundError as error:
        raise missing_extra("server", "this command") from error
    data_dir = (data_dir or home()).absolute()
    copy = backup.restore if restoring else backup.back_up
    config = config or config_file(data_dir) or (config_file(folder) if restoring else None)
    jobs = asyncio.run(copy(settings.read_config(config), data_dir, database, folder))
    return f"{jobs} job{'s' * (jobs != 1)}"
