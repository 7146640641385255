"""The rows of apps' versions, and of each project's host: its hosting job, cluster and last status."""

import time
from dataclasses import replace
from typing import Any

from sqlalchemy import delete, select, update

from raygate.domain.apps.records import AppHost, AppVersion
from raygate.domain.capacity.clusters import ClusterSpec
from raygate.store.content import packages
from raygate.store.db.database import Rows, Tx
from raygate.store.db.tables import app_hosts, app_versions

TOPIC = "apps"  # The topic for a change in what some project wants to run.
_HOSTING_JOB_COLUMN = "holder"


def _host(result: Rows) -> AppHost | None:
    if (row := result.mappings().first()) is None:
        return None
    spec = row["cluster_spec"] and ClusterSpec.model_validate(row["cluster_spec"])
    fields = {**row, "cluster_spec": spec}
    fields["hosting_job"] = fields.pop(_HOSTING_JOB_COLUMN)
    return AppHost(**fields)


def projects(tx: Tx) -> list[str]:
    return list(tx.execute(select(app_hosts.c.project).order_by(app_hosts.c.project)).scalars())


def host(tx: Tx, project: str) -> AppHost | None:
    return _host(tx.execute(select(app_hosts).where(app_hosts.c.project == project)))


def lock_host(tx: Tx, project: str) -> AppHost | None:
    """Lock and return a project's host row. Take this lock before touching its versions or its hosting job."""
    return _host(tx.execute(select(app_hosts).where(app_hosts.c.project == project).with_for_update()))


def claim_host(tx: Tx, project: str, user: str) -> AppHost:
    """Lock and return a project's host row with `user` as its user, creating it if there is none."""
    empty: dict[str, Any] = {"hosting": {}, "grown": {}, "options": {}, "observed": {}, "trouble": ""}
    new = tx.inserting(app_hosts).values(project=project, user=user, **empty)
    claimed = _host(
        tx.execute(new.on_conflict_do_update(index_elements=["project"], set_={"user": user}).returning(app_hosts))
    )
    assert claimed
    return claimed


def change_host(tx: Tx, found: AppHost, **changes: Any) -> AppHost:
    spec = changes.get("cluster_spec")
    plain = {"cluster_spec": spec.model_dump(mode="json", exclude_defaults=True)} if spec else {}
    columns = {_HOSTING_JOB_COLUMN if name == "hosting_job" else name: value for name, value in changes.items()}
    tx.execute(update(app_hosts).where(app_hosts.c.project == found.project), columns | plain)
    return replace(found, **changes)


def remove_host(tx: Tx, project: str) -> None:
    tx.execute(delete(app_hosts).where(app_hosts.c.project == project))


def versions(tx: Tx, project: str) -> list[AppVersion]:
    """Return the stored versions of all of a project's apps, oldest first."""
    query = select(app_versions).where(app_versions.c.project == project).order_by(app_versions.c.id)
    return [AppVersion(**row) for row in tx.execute(query).mappings()]


def get_version(tx: Tx, version_id: int) -> AppVersion | None:
    row = tx.execute(select(app_versions).where(app_versions.c.id == version_id)).mappings().first()
    return AppVersion(**row) if row else None


def by_token(tx: Tx, digest: str) -> AppVersion | None:
    row = tx.execute(select(app_versions).where(app_versions.c.token_digest == digest)).mappings().first()
    return AppVersion(**row) if row else None


def without_token(tx: Tx) -> dict[int, str]:
    """Return the sealed content of each version that has no token, by its id."""
    query = select(app_versions.c.id, app_versions.c.sealed).where(app_versions.c.token_digest.is_(None))
    return {row.id: row.sealed for row in tx.execute(query)}


def add_version(tx: Tx, **fields: Any) -> AppVersion:
    new = {"deployed_at": time.time(), "accepted": False, "proven": False}
    added = AppVersion(**tx.execute(app_versions.insert().returning(app_versions), fields | new).mappings().one())
    packages.add_references(tx, _package_referrer(added.id), added.packages.values())
    return added


def change_version(tx: Tx, version_id: int, **changes: Any) -> None:
    tx.execute(update(app_versions).where(app_versions.c.id == version_id), changes)


def remove_version(tx: Tx, version: AppVersion) -> None:
    tx.execute(delete(app_versions).where(app_versions.c.id == version.id))
    packages.remove_references(tx, _package_referrer(version.id))


def _package_referrer(version_id: int) -> str:
    return f"app:{version_id}"
