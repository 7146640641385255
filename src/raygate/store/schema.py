"""Bringing a database to the format of this version."""

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from raygate.domain.errors import Invalid
from raygate.store.database import Tx

_UPGRADE_LOCK = 0x7261_7967


def upgrade(tx: Tx) -> None:
    tx.take_turns(_UPGRADE_LOCK)
    if not is_current(tx):
        command.upgrade(_config(tx), "head")


def is_current(tx: Tx) -> bool:
    """False for an empty database or an older one. A newer one is refused."""
    known = [script.revision for script in ScriptDirectory.from_config(_config(tx)).walk_revisions()]
    found = MigrationContext.configure(tx.connection).get_current_revision()
    if found is not None and found not in known:
        raise Invalid(
            f"the database has format {found}, from a newer Raygate; this one knows formats up to {known[0]}. "
            "Upgrade Raygate, or restore a backup"
        )
    return found == known[0]


def _config(tx: Tx) -> Config:
    config = Config(attributes={"connection": tx.connection})
    config.set_main_option("script_location", "raygate.store:migrations")
    return config
