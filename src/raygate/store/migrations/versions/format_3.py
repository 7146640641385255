"""The third format. Like the others, it takes nothing from `store.tables`."""

import hashlib

from alembic import op
from sqlalchemy import JSON, Connection, sql

revision = "3"
down_revision = "2"


def upgrade() -> None:
    split_lanes_by_secrets(op.get_bind())


def split_lanes_by_secrets(connection: Connection) -> None:
    """Give jobs that name different secrets different lanes, since a personal secret decides where a job may run."""
    jobs = sql.table("jobs", *map(sql.column, ("seq", "lane", "ended_at")), sql.column("submitted", JSON))
    unended = sql.select(jobs.c.seq, jobs.c.lane, jobs.c.submitted["secrets"]).where(jobs.c.ended_at.is_(None))
    moves = [
        {"job": seq, "new": hashlib.sha256(" ".join([lane, *sorted(names)]).encode()).hexdigest()[:24]}
        for seq, lane, names in connection.execute(unended)
        if names
    ]
    if moves:
        move = jobs.update().where(jobs.c.seq == sql.bindparam("job")).values(lane=sql.bindparam("new"))
        connection.execute(move, moves)
