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
    String,
    Text,
    UniqueConstraint,
    inspect,
    sql,
    text,
)

revision = "2"
down_revision = "1"

_SERIAL = BigInteger().with_variant(Integer, "sqlite")
_WORD = String(32)

# An old event's type follows from its state and the one before it.
_TYPED_EVENTS = """
INSERT INTO events (position, type, at, job, project, job_id, "user", state, attempt, cause, message)
SELECT e.id,
    CASE
        WHEN e.state_before IS NULL THEN 'submitted'
        WHEN e.message LIKE 'the end of the log may be missing%' OR e.message LIKE 'cleaning up cluster %' THEN 'note'
        WHEN e.state = e.state_before AND a.dispatched_at > e.at_before AND a.dispatched_at <= e.at THEN 'dispatched'
        WHEN e.state = e.state_before THEN 'updated'
        WHEN e.state = 'starting' THEN 'admitted'
        WHEN e.state = 'running' THEN 'started'
        WHEN e.state = 'stopping' THEN 'interrupted'
        WHEN e.state = 'queued' AND e.message LIKE 'retry %' THEN 'retried'
        WHEN e.state = 'queued' THEN 'requeued'
        ELSE e.state
    END,
    e.at, e.job, j.project, j.id, j."user", e.state, e.attempt, CASE WHEN e.state = j.state THEN j.cause END, e.message
FROM (
    SELECT *, lag(state) OVER history AS state_before, lag(at) OVER history AS at_before
    FROM old_events WINDOW history AS (PARTITION BY job ORDER BY id)
) AS e
JOIN jobs AS j ON j.seq = e.job
LEFT JOIN attempts AS a ON a.job = e.job AND a.number = e.attempt
ORDER BY e.id
"""

_ENDED_ATTEMPTS = """
SELECT a.id, j.project, j."user", j.id AS job_id, a.number AS attempt, a.queue, a.flavor, a.charge, j.submitted,
    coalesce(previous.ended_at, j.created_at) AS queued_at, a.admitted_at, a.started_at, a.ended_at, a.cause
FROM attempts AS a
JOIN jobs AS j ON j.seq = a.job
LEFT JOIN attempts AS previous ON previous.job = a.job AND previous.number = a.number - 1
WHERE a.ended_at IS NOT NULL AND a.id > :after
ORDER BY a.id LIMIT 1000
"""


def upgrade() -> None:
    _give_logs_their_own_records()
    _mark_attempts_that_were_given_up()
    _make_events_a_stream()
    _start_the_usage_ledger()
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
    _record_use_and_holds()
    _record_watched_jobs()
    _add_groups()
    _sum_up_usage()
    _add_channels()
    _store_people()
    _add_schedules()
    _add_storage()
    _look_ahead()
    _store_the_configuration()
    _lead_from_jobs_to_apps()
    _index_the_text_of_jobs()
    _protect_ended_jobs()


def _lead_from_jobs_to_apps() -> None:
    op.add_column("files", Column("job", BigInteger))
    op.add_column("files", Column("job_id", Text))
    _partial_index("files_by_job", "files", ["job", "name"], "job IS NOT NULL")
    op.add_column("job_values", Column("links", JSON(none_as_null=True)))
    op.add_column("app_versions", Column("token_digest", Text))


def _add_schedules() -> None:
    _create(
        "schedules",
        ["project", "name"],
        *(_required(name, Text) for name in ("project", "name", "user", "cron", "timezone", "overlap", "command")),
        _required("sealed", Text),
        *(_required(name, JSON) for name in ("submitted", "packages")),
        Column("paused", Text),
        Column("next_at", Double),
        Column("last_job", BigInteger),
        _required("updated_at", Double),
    )
    op.create_index("schedules_by_time", "schedules", ["next_at"])
    _create(
        "ticks",
        ["id"],
        _required("id", _SERIAL),
        *(_required(name, Text) for name in ("project", "name", "outcome", "reason")),
        _required("at", Double),
        Column("job", BigInteger),
        Column("job_id", Text),
    )
    op.create_index("ticks_by_schedule", "ticks", ["project", "name", "id"])
    _partial_index("ticks_by_job", "ticks", ["job"], "job IS NOT NULL")
    _partial_index("ticks_waiting", "ticks", ["project", "name"], "outcome = 'waiting'", unique=True)


def _add_storage() -> None:
    place = ("project", "backend", "root", "key")
    _create(
        "storage",
        ["job", "member"],
        _required("job", BigInteger, ForeignKey("jobs.seq", ondelete="CASCADE", name="storage_job_fk")),
        *(_required(name, Text) for name in ("member", *place)),
    )
    op.create_index("storage_by_key", "storage", ["key"])
    op.add_column("storage", Column("size", BigInteger))
    op.add_column("storage", Column("settled", Boolean))
    _partial_index("storage_unsettled", "storage", ["project", "job", "member"], "settled IS NULL")
    _create("stored_totals", ["project"], _required("project", Text), _required("used", BigInteger))
    op.create_table(
        "storage_trash",
        _required("id", _SERIAL),
        *(_required(name, Text) for name in place),
        _required("at", Double),
        PrimaryKeyConstraint("id", name="storage_trash_pk"),
        sqlite_autoincrement=True,
    )


def _sum_up_usage() -> None:
    op.add_column("usage", Column("cost", Double))
    _partial_index("usage_unsummed", "usage", ["id"], "cost IS NULL")
    _create(
        "usage_days",
        ["dimension", "project", "day", "value"],
        _required("dimension", Text),
        _required("project", Text),
        _required("day", Integer),
        _required("value", Text),
        _required("attempts", BigInteger),
        *(_required(name, Double) for name in ("cpu_hours", "gpu_hours", "memory_gib_hours", "waiting_hours", "cost")),
    )
    _create(
        "budgets",
        ["project"],
        _required("project", Text),
        _required("first_day", Integer),
        _required("spent", Double),
        _required("level", Integer),
    )


def _add_channels() -> None:
    op.add_column("events", Column("notify", JSON(none_as_null=True)))
    op.create_table(
        "channels",
        _required("id", _SERIAL),
        *(_required(name, Text) for name in ("project", "name", "kind", "target", "sealed")),
        _required("position", BigInteger),
        Column("problem", Text),
        _required("updated_by", Text),
        _required("updated_at", Double),
        PrimaryKeyConstraint("id", name="channels_pk"),
        UniqueConstraint("project", "name", name="channels_project_name_unique"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "deliveries",
        _required("id", _SERIAL),
        _required("channel", BigInteger, ForeignKey("channels.id", ondelete="CASCADE", name="deliveries_channel_fk")),
        _required("notice", JSON),
        _required("tries", Integer),
        Column("problem", Text),
        _required("created_at", Double),
        Column("due_at", Double),
        Column("ended_at", Double),
        PrimaryKeyConstraint("id", name="deliveries_pk"),
        sqlite_autoincrement=True,
    )
    op.create_index("deliveries_by_channel", "deliveries", ["channel", "id"])
    _partial_index("deliveries_due", "deliveries", ["channel", "due_at", "id"], "due_at IS NOT NULL")
    _partial_index("deliveries_by_end", "deliveries", ["ended_at"], "ended_at IS NOT NULL")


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
        Column("grew_at", Double),
        Column("closed_at", Double),
    )
    op.execute(
        "INSERT INTO logs (job, attempt, source, size, source_offset, gap_start, gap_end, closed_at) "
        "SELECT job, number, 'driver', log_size, log_read, gap_start, gap_end, ended_at FROM attempts"
    )
    _partial_index("logs_kept", "logs", ["closed_at"], "size > gap_end - gap_start")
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


def _add_groups() -> None:
    op.add_column("jobs", Column("kind", Text))
    op.add_column("jobs", Column("tally", JSON(none_as_null=True)))
    op.add_column("jobs", Column("parent", BigInteger))
    op.add_column("jobs", Column("root", BigInteger))
    op.add_column("jobs", Column("step", Text))
    op.add_column("jobs", Column("array_index", Integer))
    op.add_column("jobs", Column("array_size", Integer))
    op.add_column("jobs", Column("held", Boolean))
    op.add_column("jobs", Column("held_by", Text))
    op.add_column("jobs", Column("rerun_of", Text))
    op.add_column("job_values", Column("pipeline", JSON(none_as_null=True)))
    _partial_index("jobs_listed", "jobs", ["project", "seq"], "parent IS NULL")
    _partial_index("members_in_order", "jobs", ["parent", "array_index"], "parent IS NOT NULL", unique=True)
    _partial_index("members_by_state", "jobs", ["parent", "state"], "parent IS NOT NULL")
    _partial_index("members_by_root", "jobs", ["root"], "root IS NOT NULL")
    for name, columns in (
        ("jobs_in_lanes", "lane, seq"),
        ("jobs_in_lanes_by_queue", "queue, lane, seq"),
        ("jobs_in_order", 'queue, priority DESC, project, "user", seq'),
    ):
        op.execute(f"DROP INDEX IF EXISTS {name}")
        op.execute(f"CREATE INDEX {name} ON jobs ({columns}) WHERE state = 'queued' AND held IS NULL AND kind IS NULL")

    def job(table: str) -> Column[Any]:
        return _required("job", BigInteger, ForeignKey("jobs.seq", ondelete="CASCADE", name=f"{table}_job_fk"))

    _create(
        "dependencies",
        ["job", "needs", "condition"],
        job("dependencies"),
        _required("needs", BigInteger),
        _required("condition", Text),
        _required("name", Text),
        _required("root", BigInteger),
    )
    op.create_index("dependencies_by_needs", "dependencies", ["needs"])
    op.create_index("dependencies_by_root", "dependencies", ["root"])
    _create("array_rows", ["job", "chunk"], job("array_rows"), _required("chunk", Integer), _required("lines", Text))
    _create("due_jobs", ["id"], _required("id", _SERIAL), _required("job", BigInteger), Column("ended", BigInteger))
    op.create_index("due_jobs_by_job", "due_jobs", ["job", "id"])
    _create(
        "member_ends",
        ["job", "rank"],
        job("member_ends"),
        _required("rank", Integer),
        *(_required(name, BigInteger) for name in ("member", "log_start", "log_end")),
    )
    _partial_index("member_ends_by_log", "member_ends", ["job", "log_end"], "log_end > log_start")


def _store_people() -> None:
    op.add_column("tokens", Column("sign_in", Text))
    op.add_column("tokens", Column("is_personal", Boolean))
    op.create_index("tokens_by_user", "tokens", ["user"])
    _create(
        "people",
        ["user"],
        *(_required(name, Text) for name in ("user", "issuer", "subject")),
        Column("claims", JSON(none_as_null=True)),
        Column("sealed", Text),
        *(_required(name, Double) for name in ("signed_in_at", "confirmed_at", "asked_at")),
    )
    op.create_index("people_by_subject", "people", ["issuer", "subject"], unique=True)
    _create(
        "sign_ins",
        ["id"],
        *(_required(name, Text) for name in ("id", "digest")),
        *(Column(name, Text) for name in ("code", "user", "refusal")),
        _required("expires_at", Double),
    )
    op.create_index("sign_ins_by_digest", "sign_ins", ["digest"], unique=True)
    op.create_index("sign_ins_by_code", "sign_ins", ["code"], unique=True)
    _create("spent_states", ["digest"], _required("digest", Text), _required("expires_at", Double))
    _create(
        "offboardings",
        ["user", "project"],
        *(_required(name, Text) for name in ("user", "project", "by")),
        _required("at", Double),
        _required("settled", Boolean),
    )
    _create(
        "personal_secrets",
        ["project", "user", "name"],
        *(_required(name, Text) for name in ("project", "user", "name", "sealed")),
        _required("updated_at", Double),
    )


def _look_ahead() -> None:
    op.add_column("attempts", Column("time_limit", Double))
    op.add_column("attempts", Column("backfilled", Boolean))
    job = Column("job", BigInteger, nullable=False, autoincrement=False)
    _create("estimates", ["job"], job, _required("at", Double), _required("basis", Text))


def _store_the_configuration() -> None:
    _create(
        "configs",
        ["version"],
        Column("version", Integer, nullable=False, autoincrement=False),
        Column("sealed", Text),
        *(_required(name, Text) for name in ("user", "summary")),
        _required("at", Double),
    )
    op.add_column("replicas", Column("config_problem", Text))


def _index_the_text_of_jobs() -> None:
    if op.get_bind().dialect.name != "sqlite":
        return
    op.execute(
        "CREATE VIRTUAL TABLE job_text USING fts5(words, content='', tokenize=trigram, detail=none, columnsize=0)"
    )
    entry = "{0}.seq, {0}.id || ' ' || {0}.command || ' ' || coalesce({0}.program, '')".format
    op.execute(f"INSERT INTO job_text (rowid, words) SELECT {entry('jobs')} FROM jobs WHERE parent IS NULL")
    op.execute(
        "CREATE TRIGGER job_text_added AFTER INSERT ON jobs WHEN NEW.parent IS NULL "
        f"BEGIN INSERT INTO job_text (rowid, words) VALUES ({entry('NEW')}); END"
    )
    op.execute(
        "CREATE TRIGGER job_text_removed AFTER DELETE ON jobs WHEN OLD.parent IS NULL "
        f"BEGIN INSERT INTO job_text (job_text, rowid, words) VALUES ('delete', {entry('OLD')}); END"
    )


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


def _make_events_a_stream() -> None:
    # The table is made anew, since SQLite cannot drop a foreign key.
    op.execute("CREATE TABLE old_events AS SELECT * FROM events")
    op.drop_table("events")
    _create(
        "events",
        ["id"],
        _required("id", _SERIAL),
        Column("position", BigInteger),
        _required("type", Text),
        _required("at", Double),
        _required("job", BigInteger),
        *(_required(name, Text) for name in ("project", "job_id", "user")),
        _required("state", _WORD),
        _required("attempt", Integer),
        Column("cause", _WORD),
        _required("message", Text),
    )
    op.execute(_TYPED_EVENTS)
    op.drop_table("old_events")
    op.create_index("events_by_job", "events", ["job", "id"])
    _partial_index("events_unnumbered", "events", ["id"], "position IS NULL")
    _partial_index("events_in_order", "events", ["position"], "position IS NOT NULL", unique=True)
    _partial_index("events_by_project", "events", ["project", "position"], "position IS NOT NULL")
    _create("event_horizons", ["project"], _required("project", Text), _required("position", BigInteger))


def _record_use_and_holds() -> None:
    def of_attempt(table: str) -> list[Column[Any]]:
        job = ForeignKey("jobs.seq", ondelete="CASCADE", name=f"{table}_job_fk")
        return [_required("job", BigInteger, job), _required("attempt", Integer)]

    op.add_column("job_values", Column("cluster", JSON))
    _create("attempt_use", ["job", "attempt"], *of_attempt("attempt_use"), _required("record", JSON))
    _create("holds", ["job"], *of_attempt("holds"), _required("until", Double), Column("sealed", Text))


def _record_watched_jobs() -> None:
    job = _required("job", BigInteger, ForeignKey("jobs.seq", ondelete="CASCADE", name="watched_jobs_job_fk"))
    _create("watched_jobs", ["job"], job, _required("patience", Double), _required("heartbeat", BigInteger))


def _start_the_usage_ledger() -> None:
    columns = [
        *(_required(name, Text) for name in ("project", "user", "job_id")),
        _required("attempt", Integer),
        *(_required(name, Text) for name in ("queue", "flavor")),
        *(_required(name, JSON) for name in ("charge", "metadata")),
        *(_required(name, Double) for name in ("queued_at", "admitted_at")),
        Column("started_at", Double),
        _required("ended_at", Double),
        Column("cause", _WORD),
    ]
    _create("usage", ["id"], _required("id", _SERIAL), *columns)
    add = sql.table("usage", *(sql.column(each.name, each.type) for each in columns)).insert()
    ended = text(_ENDED_ATTEMPTS).columns(charge=JSON, submitted=JSON)
    # In Python, since PostgreSQL refuses to look into some JSON that it stores, such as a text with a NUL.
    connection, after = op.get_bind(), 0
    while rows := [dict(row) for row in connection.execute(ended, {"after": after}).mappings()]:
        for row in rows:
            after, row["metadata"] = row.pop("id"), row.pop("submitted").get("metadata", {})
        connection.execute(add, rows)
    op.create_index("usage_by_end", "usage", ["ended_at"])
    op.create_index("usage_by_project", "usage", ["project", "ended_at"])


def _create(table: str, key: list[str], *columns: Any) -> None:
    op.create_table(table, *columns, PrimaryKeyConstraint(*key, name=f"{table}_pk"))


def _required(name: str, *definition: Any) -> Column[Any]:
    return Column(name, *definition, nullable=False)


def _partial_index(name: str, table: str, columns: list[str], where: str, unique: bool = False) -> None:
    op.create_index(name, table, columns, unique=unique, sqlite_where=text(where), postgresql_where=text(where))
