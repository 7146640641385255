"""raygate file."""

import sys
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import click

from raygate.cli.completion import file_names
from raygate.cli.connection import Connect, with_client, with_connect
from raygate.cli.failures import act_on_each
from raygate.cli.output import json_option, moment, print_json, print_table, remark
from raygate.domain.quantities import format_bytes

if TYPE_CHECKING:
    from raygate.sdk.client import Client


@click.group()
def file() -> None:
    """Keep files that the project's jobs read and write."""


@file.command()
@click.argument("path", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.argument("name", default="")
@with_connect
def put(connect: Connect, path: str, name: str) -> None:
    """Store a local file, replacing one of the same name.

    NAME is the file's own by default, and one that ends in / is put before that. A PATH of - reads stdin.
    """
    from raygate.cli.jobs.progress import StatusLine

    if not name or name.endswith("/"):
        if path == "-":
            raise click.UsageError("give a name to store stdin under, as in `raygate file put - data.csv`")
        name += Path(path).name
    client = connect(create=True)
    with StatusLine() as line:
        stored = client.put_file(name, sys.stdin.buffer if path == "-" else path, progress=line.show_upload)
    remark(f"stored {stored.name} ({format_bytes(stored.size)})")


@file.command()
@click.argument("name", shell_complete=file_names)
@click.argument("path", type=click.Path(allow_dash=True, readable=False), default=".")
@with_client
def get(client: "Client", name: str, path: str) -> None:
    """Fetch a file.

    PATH is a file to write or a folder to put it in, by default the current one. A PATH of - writes to stdout.
    """
    from raygate.cli.jobs.progress import StatusLine

    if path == "-":
        sys.stdout.buffer.writelines(client.read_file(name))
        return
    target = Path(path, PurePosixPath(name).name) if path.endswith("/") or Path(path).is_dir() else Path(path)
    with StatusLine() as line:
        client.get_file(name, target, progress=line.show_download)
    remark(f"saved {target}")


@file.command()
@click.argument("prefix", default="", shell_complete=file_names)
@json_option
@with_client
def ls(client: "Client", prefix: str, as_json: bool) -> None:
    """List files, or those whose names start with PREFIX."""
    files = list(client.files(prefix))
    rows = ([each.name, format_bytes(each.size), moment(each.updated_at), each.updated_by] for each in files)
    print_json(files) if as_json else print_table(["NAME", "SIZE", "UPDATED", "BY"], rows, empty="no files")


@file.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True, shell_complete=file_names)
@with_client
def rm(client: "Client", names: tuple[str, ...]) -> None:
    """Remove files."""
    sys.exit(0 if act_on_each(names, client.delete_file) else 1)
