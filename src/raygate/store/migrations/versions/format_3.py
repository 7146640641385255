"""The third format. Like the others, it takes nothing from `store.tables`."""

revision = "3"
down_revision = "2"


def upgrade() -> None:
    pass
