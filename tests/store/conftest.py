import contextlib

import pytest

from raygate.store.db import identity, schema
from raygate.store.db.database import Database
from tests.support.storage import fresh_storage


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def db(tmp_path):
    with (
        fresh_storage() as (server, _),
        contextlib.closing(Database(server.get("database", tmp_path / "raygate.db"))) as db,
    ):
        with db.maintenance() as tx:
            schema.upgrade(tx)
            identity.create(tx, "gateway", "sealed")
        yield db
