"""A database that the released server wrote is upgraded in place."""

import contextlib
import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from sqlalchemy import Engine, MetaData, event, select

from raygate.domain.states import JobState
from tests.store.test_formats import narrowed
from tests.support import release
from tests.support.backups import unstarted
from tests.support.gateway import log_of
from tests.support.history import CONFIG, assert_goes_on, history_of
from tests.support.stand_in import PLATFORM_ROUTES
from tests.support.storage import database_of
from tests.support.usage import ended_attempts, ledger

DATA = Path(__file__).parent / "formats/released/0.1.0.tar.xz"
UNDER_WAY = {"starting": "failed", "running": "failed", "stopping": "stopped"}
"""Each job is named for its state. With it: how it ends, since its cluster is long gone."""


@pytest.fixture
def seen(tmp_path):
    """What the release's API said of the data."""
    shutil.unpack_archive(DATA, tmp_path)
    return json.loads((tmp_path / "seen.json").read_text())


@pytest.fixture
def old(seen, stand_in, tmp_path):
    """An unstarted gateway whose storage is in format 1. Its back end is down, so the jobs under way stay so."""
    for route in PLATFORM_ROUTES:
        stand_in.fault(route, "503", times=None)
    with unstarted(tmp_path / "gateway", CONFIG, prepare=stand_in.prepare) as gateway:
        if "database" in gateway.server:
            release.restore(tmp_path / "data", gateway)
        else:
            (tmp_path / "data").rename(gateway.data_dir)
        assert contents(gateway)["alembic_version"] == [("1",)]
        yield gateway
        assert "Traceback" not in gateway.log, gateway.log


def contents(gateway):
    with contextlib.closing(database_of(gateway)) as db, db.maintenance(snapshot=True) as tx:
        (found := MetaData()).reflect(tx.connection)
        return {name: tx.execute(select(t).order_by(*t.primary_key)).all() for name, t in found.tables.items()}


def assert_whole(gateway, history):
    now = history_of(gateway)
    # The jobs under way may since have said that their back end is down.
    for name in UNDER_WAY:
        del now[f"jobs/{name}/events"][len(history[f"jobs/{name}/events"]) :]
    for job in history["jobs"]["items"]:
        if job["id"] in UNDER_WAY:
            del job["reason"], job["changed_at"]
    assert narrowed(now, history) == history


def test_it_opens_whole_and_its_jobs_go_on(old, seen, stand_in):
    assert {job["state"] for job in seen["history"]["jobs"]["items"]} == set(JobState)
    assert_whole(old.start(), seen["history"])

    stand_in.heal()
    for name, end in UNDER_WAY.items():
        job = old.client().job(name)
        assert (job.wait().state, job.info().attempts) == (end, 1)
        assert [event.state for event in job.events() if event.state.ended] == [end]
    assert log_of(old.client().job("running")).startswith("so far\n")
    assert stand_in.ledger("submit") == []
    assert_goes_on(old, *seen["tokens"])


def test_its_history_seeds_the_stream_and_the_ledger(old, seen):
    old.write_config(CONFIG | {"retention": {"events": "36500d"}})
    stream = list(old.start().client().events())

    def types(job):
        return " ".join(event.type for event in stream if event.job == job and event.type != "updated")

    attempt = "admitted dispatched started"
    assert types("retried") == f"submitted {attempt} retried {attempt} succeeded"
    assert types("stopping") == f"submitted {attempt} interrupted"
    assert (types("failed"), types("stopped")) == (f"submitted {attempt} failed", "submitted stopped")
    assert {(event.job, event.cause) for event in stream if event.cause} == {("failed", "exit"), ("stopped", "stopped")}
    assert len(stream) >= sum(len(events) for path, events in seen["history"].items() if path.endswith("/events"))
    assert ledger(old) == ended_attempts(old)
    assert ledger(old)["long", 1]["metadata"] == {"purpose": "two log pieces"}


def dying_in_the_migration(step, prepare):
    """In a gateway's process: kill it right after the statement that begins so."""

    @event.listens_for(Engine, "after_cursor_execute")
    def die(_connection, _cursor, statement, *_):
        if statement.lstrip().startswith(step):
            os.kill(os.getpid(), signal.SIGKILL)

    prepare()


def test_a_kill_during_the_migration_loses_nothing(old, seen, stand_in):
    before = contents(old)
    for step in ("ALTER TABLE attempts DROP", "DROP TABLE events", "INSERT INTO usage", "UPDATE alembic_version"):
        old.prepare = partial(dying_in_the_migration, step, stand_in.prepare)
        with pytest.raises(AssertionError, match="the gateway ended"):
            old.start()
        assert old.process.exitcode == -signal.SIGKILL, old.log
        assert contents(old) == before
    old.prepare = stand_in.prepare
    assert_whole(old.start(), seen["history"])
