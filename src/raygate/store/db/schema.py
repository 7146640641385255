"""Checks a database's format, and migrates it to that of this version."""

import functools

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text

from raygate.domain import config as domain
from raygate.domain.errors import Invalid
from raygate.store.db.database import Tx

_UPGRADE_LOCK = 0x7261_7967
_FORMAT = text("SELECT version_num FROM alembic_version")


class NewerFormat(Invalid):
    """A newer Raygate has migrated the database."""


def upgrade(tx: Tx, file: domain.Config | None = None) -> None:
    """Migrate the database to this version's format.

    If the database has data, pass the server's configuration as `file`: a migration needs the projects' OS users.
    """

    def run_as(project: str) -> str | None:
        return file.projects.get(project, file.projects["default"]).run_as if file else None

    tx.advisory_lock(_UPGRADE_LOCK)
    if not is_current(tx):
        command.upgrade(_config(tx, run_as=run_as), "head")


def is_current(tx: Tx) -> bool:
    """Return whether the database has this version's format. Raise NewerFormat if it has a newer one."""
    known, found = _known_formats(), MigrationContext.configure(tx.connection).get_current_revision()
    if found is not None and found not in known:
        raise _newer(found)
    return found == known[0]


def check_unchanged(tx: Tx) -> None:
    """Raise NewerFormat if a newer Raygate has migrated the database. Cheap enough to call each second."""
    if (found := tx.execute(_FORMAT).scalar_one()) not in _known_formats():
        raise _newer(found)


def _newer(found: str) -> NewerFormat:
    return NewerFormat(
        f"the database has format {found}, from a newer Raygate; this one knows formats up to {_known_formats()[0]}. "
        "Upgrade Raygate, or restore a backup"
    )


@functools.cache
def _known_formats() -> list[str]:
    """Return the formats that this version knows, newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_config(None)).walk_revisions()]


def _config(tx: Tx | None, **attributes: object) -> Config:
    config = Config(attributes={"connection": tx and tx.connection} | attributes)
    config.set_main_option("script_location", "raygate.store.db:migrations")
    return config
