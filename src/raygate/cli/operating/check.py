"""raygate check. Like backup, it works on a server's storage itself, and takes the server's own options."""

import asyncio
from pathlib import Path

import click

from raygate.cli.operating.backup import STORAGE_OPTIONS
from raygate.cli.operating.embedded import config_file
from raygate.cli.output import print_table, remark
from raygate.domain.errors import missing_extra
from raygate.sdk.login.gateway import home

_REMEDIES = {
    "package": "a lost package is stored again when the same code is next uploaded",
    "file": "put a lost file again, or remove it with `raygate file rm`",
    "log": "a log says where it has lost bytes; copy its blobs back from a backup, or remove its job",
    "stray": "no row names a stray blob, so it can be deleted, unless another gateway shares this store",
}


@click.command(params=[*STORAGE_OPTIONS])
def check(config: Path | None, data_dir: Path | None, database: str | None) -> None:
    """Compare the database with the blob store, and list what is lost or stray. It changes nothing.

    Give it the options that the server has; the server may be running. It exits with 1 if anything is lost.
    """
    try:
        from raygate.server import check, settings
    except ModuleNotFoundError as error:
        raise missing_extra("server", "this command") from error
    data_dir = (data_dir or home()).absolute()
    found = asyncio.run(
        check.check(settings.read_config(config or config_file(data_dir), data_dir), data_dir, database)
    )
    rows: list[list[object]] = [["lost", *owner[:2], count, owner.name] for owner, count in sorted(found.lost.items())]
    rows += [["stray", None, None, 1, key] for key in found.strays]
    if rows:
        print_table(["PROBLEM", "PROJECT", "KIND", "BLOBS", "NAME"], rows)
    remark(f"the store has {found.blobs:,} blobs; {found.lost.total():,} are lost, and {len(found.strays):,} are stray")
    for kind, remedy in _REMEDIES.items():
        if any(kind in (row[0], row[2]) for row in rows):
            remark(remedy)
    if found.lost:
        raise click.exceptions.Exit(1)
