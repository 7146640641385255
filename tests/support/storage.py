"""Where gateways keep their data: SQLite and disk or, with RAYGATE_TEST_STORAGE=production, PostgreSQL and S3."""

import atexit
import functools
import itertools
import os
import shutil
from contextlib import contextmanager

from obstore.store import LocalStore, S3Store

from raygate.store.db.database import Database
from tests.support.gateway import GatewayProcess
from tests.support.storage_servers import S3, Postgres

DEFAULT = os.environ.get("RAYGATE_TEST_STORAGE") or "local"
_replica_numbers = itertools.count(1)


@functools.cache
def postgres():
    """Started when it is first needed, for all of the tests."""
    return _started(Postgres())


@functools.cache
def s3():
    return _started(S3())


def _started(server):
    atexit.register(server.close)
    return server.start()


@contextmanager
def fresh_storage(kind=None):
    """Keys for the configuration's `server` section, and variables for the server's environment."""
    match kind or DEFAULT:
        case "local":
            yield {}, {}
        case "production":
            yield {"database": postgres().new_database(), "blobs": s3().new_prefix()}, s3().variables
        case other:
            raise ValueError(f"the storage is local or production, not {other}")


def replica_of(first, **options):
    """Another gateway on a started one's storage, as if on another machine. The caller starts and closes it."""
    folder = first.folder.with_name(f"{first.folder.name}-replica-{next(_replica_numbers)}")
    options = {"server": first.server, "env": first.env, "prepare": first.prepare} | options
    replica = GatewayProcess(folder, first.config, **options)
    replica.token = first.token
    replica.data_dir.mkdir()
    shutil.copy(first.data_dir / "secret-key", replica.data_dir)
    return replica


def database_of(gateway):
    """For what the API does not show. The caller closes it."""
    return Database(gateway.server.get("database") or gateway.data_dir / "raygate.db")


def blob_keys(gateway):
    if url := gateway.server.get("blobs"):
        settings = {name.lower(): value for name, value in s3().variables.items() if name != "AWS_ALLOW_HTTP"}
        store = S3Store.from_url(url, config=settings, client_options={"allow_http": True})
    else:
        store = LocalStore(gateway.data_dir / "blobs")
    return {blob["path"] for blob in store.list().collect()}
