"""A stop that no person asked for has its own cause, in groups and in notices too."""

import contextlib

import pytest

from raygate.domain.notices.notice import Notice
from raygate.domain.states import Cause
from raygate.services.jobs import lifecycle
from raygate.store.jobs import jobs
from tests.support.storage import database_of
from tests.support.waiting import PATIENCE, until


def test_the_members_of_a_group_get_its_cause(lab):
    steps = {"a": {"array": "0-2%1"}, "b": {"after_any": "a"}}
    lab.client.submit("hold", id="left", steps=steps, stop_if_unwatched=1)
    other = lab.gateway.client(project=lab.project)
    assert other.job("left").wait(PATIENCE).cause == "client_gone"
    members = [*other.job("left").members(), *other.job("left_a").members()]
    assert [member.cause for member in members] == ["client_gone"] * 5


def test_a_group_gets_the_cause_of_its_first_stopped_member(lab):
    array = lab.client.submit("true", id="part", array="0-1", queue="closed")
    with contextlib.closing(database_of(lab.gateway)) as db:

        def stop_as_idle():
            with db.maintenance() as tx:
                if member := jobs.by_id(tx, lab.project, "part_1"):
                    lifecycle.interrupt(tx, member.seq, Cause.IDLE, "idle")
                return member

        until(stop_as_idle)
    until(lambda: array.info().members.stopped)
    lab.client.job("part_0").stop()
    assert (array.wait(PATIENCE).state, array.info().cause) == ("stopped", "idle")


@pytest.mark.parametrize(("cause", "ending"), [("stopped", "stopped"), ("idle", "stopped (idle)")])
def test_a_notice_names_the_cause_unless_a_person_stopped_the_job(cause, ending):
    notice = Notice(id="", type="job.stopped", at=0, project="lab", reason="", job="train", user="ada", cause=cause)
    assert notice.title == f"Job train of ada in lab {ending}"
