"""Gateways on PostgreSQL, and looking into a gateway's database."""

import contextlib

from sqlalchemy import text

from raygate.store.db.tables import jobs
from tests.support.gateway import GatewayProcess
from tests.support.storage import database_of, replica_of
from tests.support.storage_servers import Postgres


@contextlib.contextmanager
def on_postgres(folder, config, *, replicas=1, prepare=None):
    """Started replicas, on a new server that syncs each commit to disk. They share one folder for their blobs."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(Postgres(fsync=True))).start()
        first = GatewayProcess(folder, config, server={"database": server.new_database()}, prepare=prepare)
        gateways = [stack.enter_context(contextlib.closing(first)).start()]
        assert query(first, "SELECT current_setting('fsync'), current_setting('synchronous_commit')") == [("on", "on")]
        for _ in range(replicas - 1):
            replica = stack.enter_context(contextlib.closing(replica_of(first)))
            (replica.data_dir / "blobs").symlink_to(first.data_dir / "blobs")
            gateways.append(replica.start())
        yield gateways


def query(gateway, sql, **values):
    """Past the gateway, so that looking costs it nothing."""
    with contextlib.closing(database_of(gateway)) as db, db.maintenance(snapshot=sql.startswith("SELECT")) as tx:
        rows = tx.execute(text(sql), values)
        return rows.all() if rows.returns_rows else None


def count(gateway, state):
    return query(gateway, "SELECT count(*) FROM jobs WHERE state = :state", state=state)[0][0]


def copy_jobs(gateway, times, which="true", **changed):
    """Copy jobs' rows, since submitting so many would take minutes. All is SQL, in which n is the copy's number."""
    columns = {column.name: f'"{column.name}"' for column in jobs.columns if column.name != "seq"}
    values = (columns | {"id": "id || '-' || n"} | changed).values()
    query(
        gateway,
        f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {times}) "
        f"INSERT INTO jobs ({', '.join(columns.values())}) "
        f"SELECT {', '.join(values)} FROM jobs, copies WHERE {which} ORDER BY n, seq",
    )
