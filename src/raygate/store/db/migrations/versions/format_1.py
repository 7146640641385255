"""The first format. It is released, so it never changes, and takes nothing from `store.tables`, which does."""

from typing import Any

from alembic import op
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
    text,
)

revision = "1"
down_revision = None

_metadata = MetaData(naming_convention={"pk": "%(table_name)s_pk"})
_SERIAL = BigInteger().with_variant(Integer, "sqlite")
_WORD = String(32)
_BYTE_ORDERED = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    _metadata.create_all(op.get_bind())


def _required(name: str, *definition: Any) -> Column[Any]:
    return Column(name, *definition, nullable=False)


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": text(condition), "postgresql_where": text(condition)}


Table(
    "app_hosts",
    _metadata,
    Column("project", Text, primary_key=True),
    _required("user", Text),
    _required("hosting", JSON),
    _required("grown", JSON),
    _required("options", JSON),
    Column("holder", BigInteger),
    Column("cluster", Text),
    Column("cluster_spec", JSON),
    _required("observed", JSON),
    _required("trouble", Text),
)
Table(
    "app_versions",
    _metadata,
    Column("id", _SERIAL, primary_key=True),
    _required("project", Text),
    _required("name", Text),
    Column("route", Text),
    _required("public", Boolean),
    _required("secrets", JSON),
    _required("sealed", Text),
    _required("packages", JSON),
    _required("user", Text),
    _required("deployed_at", Double),
    _required("accepted", Boolean),
    _required("proven", Boolean),
    Column("failure", Text),
    Index("app_versions_by_project", "project", "id"),
    sqlite_autoincrement=True,
)
Table(
    "audit",
    _metadata,
    Column("id", _SERIAL, primary_key=True),
    _required("at", Double),
    _required("project", Text),
    _required("user", Text),
    _required("action", Text),
    _required("target", Text),
    Index("audit_by_project", "project", "id"),
)
Table(
    "clusters",
    _metadata,
    Column("name", Text, primary_key=True),
    _required("backend", Text),
    _required("shape", Text),
    _required("spec", JSON),
    _required("state", _WORD),
    _required("reason", Text),
    Column("cause", _WORD),
    Column("session", Text),
    _required("nodes", JSON),
    _required("sealed", Text),
    _required("created_at", Double),
    Column("ready_at", Double),
    Column("idle_since", Double),
    Index("clusters_by_shape", "shape"),
)
Table(
    "files",
    _metadata,
    Column("project", Text, primary_key=True),
    Column("name", _BYTE_ORDERED, primary_key=True),
    _required("key", Text),
    _required("size", BigInteger),
    _required("updated_by", Text),
    _required("updated_at", Double),
)
Table(
    "gateway",
    _metadata,
    Column("id", Text, primary_key=True),
    _required("sealed", Text),
    _required("term", BigInteger),
    Column("heartbeat", BigInteger),
)
Table(
    "jobs",
    _metadata,
    Column("seq", _SERIAL, primary_key=True),
    _required("project", Text),
    _required("id", Text),
    _required("user", Text),
    _required("owner", Text),
    Column("program", Text),
    _required("command", Text),
    _required("submitted", JSON),
    Column("sealed", Text),
    _required("packages", JSON),
    Column("traceparent", Text),
    Column("request_key", Text),
    _required("queue", Text),
    _required("priority", Integer),
    _required("lane", Text),
    _required("state", _WORD),
    _required("version", Integer),
    _required("reason", Text),
    Column("cause", _WORD),
    Column("exit_code", Integer),
    _required("attempts", Integer),
    _required("retries_used", Integer),
    _required("not_before", Double),
    Column("cluster", Text),
    Column("driver_id", Text),
    Column("driver", JSON),
    Column("progress", JSON),
    _required("created_at", Double),
    _required("changed_at", Double),
    Column("started_at", Double),
    Column("ended_at", Double),
    CheckConstraint("(state IN ('succeeded', 'failed', 'stopped')) = (ended_at IS NOT NULL)", name="jobs_end_once"),
    UniqueConstraint("project", "id", name="jobs_project_id_unique"),
    Index("jobs_by_driver", "project", "driver_id", "seq", **_where("driver_id IS NOT NULL")),
    Index("jobs_by_end", "ended_at", **_where("ended_at IS NOT NULL")),
    Index("jobs_by_project", "project", "seq"),
    Index("jobs_by_queue", "project", "queue", "state", "seq"),
    Index("jobs_by_request", "project", "request_key", unique=True, **_where("request_key IS NOT NULL")),
    Index("jobs_by_state", "project", "state", "seq"),
    Index("jobs_by_user", "project", "user", "state", "seq"),
    Index("jobs_in_lanes", "lane", "seq", **_where("state = 'queued'")),
    Index("jobs_in_order", "queue", text("priority DESC"), "seq", "user", **_where("state = 'queued'")),
    Index("jobs_unended", "state", "seq", **_where("ended_at IS NULL")),
    sqlite_autoincrement=True,
)
Table("lane_reasons", _metadata, Column("lane", Text, primary_key=True), _required("reason", Text))
Table(
    "packages",
    _metadata,
    Column("key", Text, primary_key=True),
    _required("project", Text),
    _required("name", Text),
    _required("digest", Text),
    _required("size", BigInteger),
    _required("uploaded_at", Double),
    _required("used_at", Double),
    Index("packages_by_name", "project", "name", "uploaded_at"),
)
Table(
    "program_shares",
    _metadata,
    Column("project", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("guest", Text, primary_key=True),
    Index("program_shares_by_guest", "guest"),
)
Table(
    "program_versions",
    _metadata,
    Column("project", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    _required("description", Text),
    Column("arguments_schema", JSON),
    _required("submitted", JSON),
    Column("sealed", Text),
    _required("packages", JSON),
    Column("request_key", Text),
    _required("created_by", Text),
    _required("created_at", Double),
)
Table(
    "programs",
    _metadata,
    Column("project", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    _required("last_version", Integer),
)
Table("queue_modes", _metadata, Column("queue", Text, primary_key=True), _required("mode", _WORD))
Table(
    "queue_samples",
    _metadata,
    Column("slot", BigInteger, primary_key=True, autoincrement=False),
    Column("queue", Text, primary_key=True),
    _required("waiting", Integer),
    _required("running", Integer),
    _required("used", JSON),
)
Table(
    "secrets",
    _metadata,
    Column("project", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    _required("sealed", Text),
    _required("updated_by", Text),
    _required("updated_at", Double),
)
Table(
    "tokens",
    _metadata,
    Column("id", Text, primary_key=True),
    _required("digest", Text),
    _required("user", Text),
    _required("project", Text),
    _required("role", _WORD),
    _required("created_at", Double),
    Column("expires_at", Double),
    Column("revoked_at", Double),
    UniqueConstraint("digest", name="tokens_digest_unique"),
)
Table("trash", _metadata, Column("prefix", Text, primary_key=True))
Table(
    "attempts",
    _metadata,
    Column("id", _SERIAL, primary_key=True),
    _required("job", BigInteger, ForeignKey("jobs.seq", name="attempts_job_fk", ondelete="CASCADE")),
    _required("number", Integer),
    _required("cluster", Text),
    _required("submission_id", Text),
    _required("queue", Text),
    _required("user", Text),
    _required("priority", Integer),
    _required("flavor", Text),
    _required("charge", JSON),
    Column("sealed", Text),
    Column("ending", _WORD),
    _required("reason", Text),
    Column("cause", _WORD),
    Column("exit_code", Integer),
    _required("admitted_at", Double),
    Column("dispatched_at", Double),
    Column("accepted_at", Double),
    Column("started_at", Double),
    Column("ended_at", Double),
    _required("log_size", BigInteger),
    _required("log_read", BigInteger),
    _required("gap_start", BigInteger),
    _required("gap_end", BigInteger),
    UniqueConstraint("job", "number", name="attempts_job_number_unique"),
    Index("attempts_by_turn", "queue", "user", "admitted_at"),
    Index("attempts_on_cluster", "cluster", **_where("ended_at IS NULL")),
    Index("attempts_one_live", "job", unique=True, **_where("ended_at IS NULL")),
    Index("attempts_with_log", "ended_at", **_where("gap_end - gap_start < log_size")),
    sqlite_autoincrement=True,
)
Table(
    "events",
    _metadata,
    Column("id", _SERIAL, primary_key=True),
    _required("job", BigInteger, ForeignKey("jobs.seq", name="events_job_fk", ondelete="CASCADE")),
    _required("at", Double),
    _required("state", _WORD),
    _required("attempt", Integer),
    _required("message", Text),
    Index("events_by_job", "job", "id"),
)
Table(
    "job_values",
    _metadata,
    Column("job", BigInteger, ForeignKey("jobs.seq", name="job_values_job_fk", ondelete="CASCADE"), primary_key=True),
    Column("arguments", JSON),
    Column("result", Text),
    Column("result_attempt", Integer),
)
Table(
    "package_uses",
    _metadata,
    Column("holder", Text, primary_key=True),
    Column("package", Text, ForeignKey("packages.key", name="package_uses_package_fk"), primary_key=True),
    Index("package_uses_by_package", "package"),
)
Table(
    "sessions",
    _metadata,
    Column("digest", Text, primary_key=True),
    _required("token", Text, ForeignKey("tokens.id", name="sessions_token_fk")),
    _required("is_link", Boolean),
    _required("expires_at", Double),
    Index("sessions_by_expiry", "expires_at"),
)
