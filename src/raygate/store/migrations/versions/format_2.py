"""The second format. Like the first, it takes nothing from `store.tables`."""

from typing import Any

from alembic import op
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    PrimaryKeyConstraint,
    Text,
    inspect,
    text,
)

revision = "2"
down_revision = "1"


def upgrade() -> None:
    _give_logs_their_own_records()
    _mark_attempts_that_were_given_up()
    _create(
        "outages",
        ["site"],
        _required("site", Text),
        _required("backend", Text),
        _required("project", Text),
        Column("queue", Text),
        _required("reason", Text),
        _required("since", Double),
    )
    op.add_column("clusters", Column("ray_version", Text))
    op.add_column("clusters", Column("checks_tokens", Boolean))
    op.add_column("trash", Column("due_at", Double))
    _record_environments()
    _replace_the_leader_by_leases()
    _store_the_whole_lifecycle()
    _protect_ended_jobs()


def _record_environments() -> None:
    op.add_column("packages", Column("has_lock", Boolean))
    op.add_column("job_values", Column("packages", JSON(none_as_null=True)))
    op.add_column("job_values", Column("pins", JSON(none_as_null=True)))
    op.add_column("job_values", Column("lock_problem", Text))
    _partial_index("jobs_building", "jobs", ["seq"], "state = 'queued' AND not_before = 100000000000")


def _give_logs_their_own_records() -> None:
    _create(
        "logs",
        ["job", "attempt", "source"],
        _required("job", BigInteger, ForeignKey("jobs.seq", ondelete="CASCADE", name="logs_job_fk")),
        _required("attempt", Integer),
        _required("source", Text),
        *(_required(name, BigInteger) for name in ("size", "source_offset", "gap_start", "gap_end")),
        Column("problem", Text),
        Column("closed_at", Double),
    )
    op.execute(
        "INSERT INTO logs (job, attempt, source, size, source_offset, gap_start, gap_end, closed_at) "
        "SELECT job, number, 'driver', log_size, log_read, gap_start, gap_end, ended_at FROM attempts"
    )
    _partial_index("logs_kept", "logs", ["closed_at"], "gap_end - gap_start < size")
    op.drop_index("attempts_with_log")
    for name in ("log_size", "log_read", "gap_start", "gap_end"):
        op.drop_column("attempts", name)


def _mark_attempts_that_were_given_up() -> None:
    op.add_column("attempts", Column("may_be_running", Boolean))
    op.execute(
        "UPDATE attempts SET may_be_running = TRUE WHERE cause = 'cluster_lost' AND dispatched_at IS NOT NULL "
        "AND job IN (SELECT seq FROM jobs WHERE ended_at IS NULL)"
    )
    _partial_index("attempts_by_end", "attempts", ["ended_at"], "ended_at IS NOT NULL")
    _partial_index("attempts_given_up", "attempts", ["flavor"], "may_be_running IS NOT NULL")


def _replace_the_leader_by_leases() -> None:
    # With a new term and no heartbeat, a replica of format 1 that still runs can neither write nor lead.
    op.execute("UPDATE gateway SET term = term + 1")
    op.drop_column("gateway", "heartbeat")
    _create("replicas", ["id"], _required("id", Text), _required("heartbeat", BigInteger), _required("locations", JSON))
    holder = ForeignKey("replicas.id", ondelete="CASCADE", name="leases_replica_fk")
    _create("leases", ["name"], _required("name", Text), _required("replica", Text, holder), _required("token", Text))
    op.add_column("clusters", Column("location", Text))
    op.add_column("clusters", Column("misplaced", Boolean))
    op.add_column("clusters", Column("leftovers", JSON(none_as_null=True)))


def _store_the_whole_lifecycle() -> None:
    op.add_column("attempts", Column("project", Text))
    op.add_column("attempts", Column("signals", Integer))
    op.add_column("attempts", Column("signalled_at", Double))
    op.add_column("attempts", Column("verdict", JSON(none_as_null=True)))
    op.execute("UPDATE attempts SET project = (SELECT project FROM jobs WHERE jobs.seq = attempts.job)")
    op.drop_index("attempts_by_turn")
    op.create_index("attempts_by_turn", "attempts", ["queue", "project", "user", "admitted_at"])


def _protect_ended_jobs() -> None:
    columns = (
        f'"{column["name"]}"' for column in inspect(op.get_bind()).get_columns("jobs") if column["name"] != "sealed"
    )
    trigger = (
        f"CREATE TRIGGER jobs_stay_ended BEFORE UPDATE OF {', '.join(columns)} ON jobs "
        "FOR EACH ROW WHEN (OLD.ended_at IS NOT NULL)"
    )
    if op.get_bind().dialect.name == "sqlite":
        op.execute(f"{trigger} BEGIN SELECT RAISE(ABORT, 'an ended job never changes'); END")
        return
    op.execute(
        "CREATE FUNCTION refuse_change_of_ended_job() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN RAISE check_violation USING MESSAGE = 'an ended job never changes'; END $$"
    )
    op.execute(f"{trigger} EXECUTE FUNCTION refuse_change_of_ended_job()")


def _create(table: str, key: list[str], *columns: Any) -> None:
    op.create_table(table, *columns, PrimaryKeyConstraint(*key, name=f"{table}_pk"))


def _required(name: str, *definition: Any) -> Column[Any]:
    return Column(name, *definition, nullable=False)


def _partial_index(name: str, table: str, columns: list[str], where: str) -> None:
    op.create_index(name, table, columns, sqlite_where=text(where), postgresql_where=text(where))
