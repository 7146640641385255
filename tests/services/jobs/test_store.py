"""What the store and the database refuse, and what admission survives."""

import contextlib
from functools import partial
from unittest import mock

import pytest
from sqlalchemy import exc, text

from raygate.controllers.clusters.cluster_writes import make_room
from raygate.domain.errors import Conflict
from raygate.domain.jobs.transitions import Transition
from raygate.domain.states import ClusterState
from raygate.store.capacity import clusters
from raygate.store.jobs import jobs
from tests.backends.configs import cluster_spec, configure
from tests.support.gateway import log_of, reaches
from tests.support.stand_in import roomy
from tests.support.stand_in_backend import StandInBackend
from tests.support.storage import database_of
from tests.support.waiting import until


@contextlib.contextmanager
def transaction(gateway):
    with contextlib.closing(database_of(gateway)) as db, db.maintenance() as tx:
        yield tx


def test_the_store_refuses_a_change_that_the_table_lacks(start_held):
    gateway = start_held()
    gateway.client().submit("true", id="waiting")
    with transaction(gateway) as tx, pytest.raises(Conflict, match="a job that is queued cannot be started"):
        jobs.change(tx, jobs.by_id(tx, "default", "waiting"), Transition.STARTED)


@pytest.mark.parametrize("change", ["state = 'queued', ended_at = NULL", "reason = 'other'", "exit_code = 0"])
def test_the_database_refuses_to_change_an_ended_job(start_held, change):
    gateway = start_held()
    stopped = gateway.client().submit("true").stop()
    with transaction(gateway) as tx:
        tx.execute(text("UPDATE jobs SET sealed = NULL"))
    with pytest.raises(Exception, match="an ended job never changes") as refusal, transaction(gateway) as tx:
        tx.execute(text(f"UPDATE jobs SET {change}"))
    assert isinstance(refusal.value.__context__, exc.IntegrityError)
    assert gateway.client().job(stopped.id).info() == stopped


@pytest.mark.parametrize("damage", ["""submitted = '{"command": "true", "from_the_future": 1}'""", "cause = 'new'"])
def test_a_row_that_cannot_be_read_halts_no_other_kind_of_job(start_held, stand_in, damage):
    gateway = start_held(roomy(), prepare=stand_in.prepare)
    client = gateway.client()
    for name in ("damaged", "behind"):
        client.submit("true", id=name, cpus=2)
    gateway.kill()
    with transaction(gateway) as tx:
        tx.execute(text(f"UPDATE jobs SET {damage} WHERE id = 'damaged'"))
    gateway.start()
    client.set_queue_mode("default", "open")
    assert client.submit("true").wait().state == "succeeded"
    until(lambda: "cannot read the first job of its kind" in client.job("behind").info().reason)


def pointing_at(place, prepare):
    prepare()
    mock.patch.object(StandInBackend, "location", mock.AsyncMock(return_value=place)).start()


def test_a_back_end_that_points_elsewhere_leaves_its_clusters_alone_until_one_is_given_up(start_gateway, stand_in):
    gateway = start_gateway(roomy(), prepare=partial(pointing_at, "here", stand_in.prepare))
    job = gateway.client().submit("echo ran; hold", retries=1)
    cluster = reaches(job, "running").cluster
    until(lambda: log_of(job))
    gateway.kill()
    gateway.prepare = partial(pointing_at, "there", stand_in.prepare)
    gateway.start()
    until(lambda: f"raygate cluster rm --force {cluster}" in job.info().reason)
    assert (job.info().state, len(stand_in.ledger("start"))) == ("running", 1)

    gateway.client().delete_cluster(cluster, force=True)
    until(lambda: job.attempts()[0].cause == "cluster_lost")


def test_room_is_made_where_it_is_wanted_whatever_is_stuck_elsewhere(start_held):
    gateway = start_held()
    gateway.stop()
    with transaction(gateway) as tx:

        def add(name, **changes):
            clusters.add(tx, name, cluster_spec(configure()), "")
            return clusters.change(tx, clusters.get(tx, name), **changes)

        add("stuck", location="retired", idle_since=1, state=ClusterState.DELETING)
        add("far", location="other", idle_since=2, state=ClusterState.READY)
        add("near", location="here", idle_since=3, state=ClusterState.READY)
        make_room(tx, add("wanting", location="here"))
        assert [clusters.get(tx, name).state for name in ("far", "near")] == ["ready", "deleting"]
