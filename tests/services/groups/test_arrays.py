import itertools
import json

import pytest

from raygate.sdk.errors import Conflict, Invalid, JobFailed, LimitReached, NotFound
from tests.support.gateway import log_of, reaches
from tests.support.waiting import until


def test_each_member_is_a_job_that_knows_its_index(lab):
    array = lab.client.submit("printenv RAYGATE_ARRAY_INDEX; printenv RAYGATE_ARRAY_SIZE", id="idx", array="9,0-4:2")
    info = array.wait()
    assert (info.state, info.exit_code, info.attempts, info.members.succeeded) == ("succeeded", 0, 0, 4)
    assert [member.id for member in array.members()] == ["idx_0", "idx_2", "idx_4", "idx_9"]
    assert (log_of(lab.client.job("idx_9")), lab.client.job("idx_9").info().group) == ("9\n4\n", "idx")
    assert [job.id for job in lab.client.jobs()] == ["idx"]
    assert [event.state for event in array.events()] == ["queued", "running", "succeeded"]

    alone = lab.client.job("idx_4").rerun()
    assert (alone.wait().group, log_of(alone)) == (None, "4\n4\n")


def test_no_more_than_the_cap_run_at_once(lab):
    assert lab.client.submit("sleep 0.02", id="cap", array="0-11%3").wait().state == "succeeded"
    runs = [entry for entry in lab.stand_in.ledger() if entry.get("job", "").startswith("cap_")]
    assert max(itertools.accumulate({"start": 1, "end": -1}.get(entry["event"], 0) for entry in runs)) <= 3
    assert sorted(lab.started("cap_")) == sorted(f"cap_{index}" for index in range(12))


def test_more_members_than_wait_at_once_all_run_once(lab):
    assert lab.client.submit("true", id="many", array="0-119").wait().members.succeeded == 120
    assert sorted(lab.started("many_")) == sorted(f"many_{index}" for index in range(120))


def test_each_member_has_its_own_retries(lab):
    array = lab.client.submit("flaky 1", array="0-1", retries=1)
    assert array.wait().state == "succeeded"
    assert [member.attempts for member in array.members()] == [2, 2]


def test_rows_are_arguments_and_results_come_in_order_or_as_they_finish(lab):
    array = lab.client.map("hold", ({"rate": rate} for rate in (1, 2, 3)), id="map", arguments={"rate": 0, "seed": 7})
    assert lab.inside("map_1").get("/v1/attempt/arguments").json() == {"rate": 2, "seed": 7}
    as_completed, in_order = array.as_completed(), array.results()
    lab.finish("map_2", "c")
    first = next(as_completed)
    assert (first.index, first.arguments, first.result) == (2, {"rate": 3, "seed": 7}, "c")
    lab.finish("map_0", "a")
    assert next(in_order) == "a"
    lab.finish("map_1", {"b": [1]})
    assert list(in_order) == [{"b": [1]}, "c"]
    assert [member.index for member in as_completed] == [0, 1]
    assert array.result() == ["a", {"b": [1]}, "c"]


def test_a_failure_stops_no_other_member_and_fails_the_array(lab):
    array = lab.client.submit("exit 3", id="bad", array="0-6")
    info = array.wait()
    assert (info.state, info.cause, info.exit_code, info.members.failed) == ("failed", "exit", 3, 7)
    assert len(info.members.failures) == 5
    assert info.reason == f"7 of 7 members failed; {info.members.failures[0].id}: the command exited with code 3"
    with pytest.raises(JobFailed, match="bad_0"):
        list(array.results())


def test_the_log_of_an_array_holds_its_members_in_the_order_of_their_ends(lab):
    array = lab.client.submit("hold; printenv RAYGATE_JOB_ID; echo done", id="log", array="0-1")
    following = array.logs(follow=True)
    lab.finish("log_1")
    first = next(following)
    lab.finish("log_0")
    whole = "\n[raygate] log_1 succeeded\nlog_1\ndone\n\n[raygate] log_0 succeeded\nlog_0\ndone\n"
    assert (first + b"".join(following)).decode() == log_of(array) == whole
    assert log_of(array, tail=3) == "done\n\n[raygate] log_0 succeeded\nlog_0\ndone\n"


def test_a_large_array_leaves_room_for_another_user(lab):
    array = lab.client.submit("sleep 0.01", id="large", array="0-99999", queue="narrow")
    reaches(array, "running")
    other = lab.gateway.client(lab.gateway.token_for("bo", lab.project)).submit("true", queue="narrow")
    ended = other.wait()
    ahead = [
        member for member in array.members(limit=100) if member.started_at and member.started_at < ended.started_at
    ]
    assert len([member for member in ahead if member.started_at > ended.created_at]) <= 2
    array.stop()
    info = array.wait()
    assert (info.state, info.reason) == ("stopped", "stopped by ada")
    assert (info.members.succeeded + info.members.stopped, info.members.queued) == (100_000, 0)


def test_a_member_can_be_read_awaited_and_stopped_before_its_turn(lab):
    array = lab.client.map("hold", [{"n": n} for n in range(5)], id="turn", array="%1")
    last, watched = lab.client.job("turn_4"), lab.client.job("turn_1").watch()
    assert (last.info().state, last.info().reason) == ("queued", "waiting for its turn in array turn")
    assert (last.arguments(), last.attempts(), log_of(last)) == ({"n": 4}, [], "")
    assert next(watched).state == "queued"
    dependent = lab.client.submit("true", after="turn_2")
    assert lab.client.job("turn_3").stop().state == "stopped"
    with pytest.raises(NotFound):
        lab.client.job("turn_5").info()

    lab.stand_in.release(*(f"turn_{n}" for n in range(5)))
    assert list(watched)[-1].state == dependent.wait().state == "succeeded"
    assert (array.wait().state, array.info().reason) == ("stopped", "1 of 5 members was stopped")
    assert lab.started("turn_") == ["turn_0", "turn_1", "turn_2", "turn_4"]


def test_a_stopped_array_accounts_for_members_that_never_had_their_turn(lab):
    array = lab.client.map("hold", [{"n": n} for n in range(4)], id="halt", array="%2")
    lab.finish("halt_0", 1)
    reaches(lab.client.job("halt_2"), "running")
    array.stop()
    assert sorted((each.index, each.state, each.arguments["n"]) for each in array.as_completed()) == [
        (0, "succeeded", 0),
        *((n, "stopped", n) for n in (1, 2, 3)),
    ]
    assert lab.client.job("halt_3").wait().reason == "stopped by ada"
    assert [member.id for member in array.members(state="succeeded")] == ["halt_0"]
    assert not [job for job in lab.stand_in.running() if job.startswith("halt")]
    assert lab.client.submit("true", after="halt_3").wait().reason.startswith("skipped: job halt_3 was stopped")


def test_a_rerun_of_what_failed_keeps_the_rest_even_once_the_first_is_removed(lab):
    first = lab.client.map("hold", [{"n": n} for n in range(3)], id="once")
    with pytest.raises(Conflict, match="is still"):
        first.rerun(failed=True)
    lab.finish("once_0", "a")
    lab.finish("once_2", "c")
    first.stop()
    first.wait()

    second = first.rerun("twice", failed=True)
    with pytest.raises(Conflict, match="job twice still needs job once"):
        first.delete()
    assert lab.inside("twice_1").get("/v1/attempt/arguments").json() == {"n": 1}
    lab.finish("twice_1", "b")
    assert list(second.results()) == ["a", "b", "c"]
    second.wait()
    first.delete()
    assert (second.result(), lab.started("twice")) == (["a", "b", "c"], ["twice_1"])
    assert (lab.client.job("twice_2").info().reason, lab.client.job("twice_2").arguments()) == (
        "kept from once_2",
        {"n": 2},
    )
    told = [(event.type, event.state) for event in lab.client.events() if event.job == "twice_2"]
    assert told == [("submitted", "queued"), ("succeeded", "succeeded")]
    with pytest.raises(Conflict, match="nothing is left"):
        second.rerun(failed=True)

    assert second.rerun("whole").info().members.size == 3
    assert lab.inside("whole_2").get("/v1/attempt/arguments").json() == {"n": 2}
    lab.client.job("whole").stop()


def test_a_group_is_removed_with_its_members_and_frees_their_ids(lab):
    array = lab.client.submit("true", id="gone", array="0-99999", queue="closed")
    until(lambda: lab.client.job("gone_99").info().position)
    with pytest.raises(Conflict, match="stop it first"):
        array.delete()
    array.stop()
    array.wait()
    with pytest.raises(Conflict, match="is a member of array gone"):
        lab.client.job("gone_0").delete()
    array.delete()
    for job_id in ("gone", "gone_0", "gone_99", "gone_5000"):
        with pytest.raises(NotFound):
            lab.client.job(job_id).info()
    assert lab.client.submit("true", id="gone", array="0-1").wait().state == "succeeded"


def test_an_array_counts_once_against_the_limit_on_waiting_jobs(lab):
    for _ in range(5):
        array = lab.client.submit("true", array="0-9", queue="closed")
    assert "its members are in queue closed" in array.info().reason
    with pytest.raises(LimitReached):
        lab.client.submit("true", queue="closed")


def test_ids_that_would_collide_are_refused_before_anything_is_stored(lab):
    lab.client.submit("true", id="a_5000", queue="closed")
    with pytest.raises(Conflict, match="a member would get the id a_5000"):
        lab.client.submit("true", id="a", array="0-9999", queue="closed")
    lab.client.submit("true", id="a", array="0-4999", queue="closed")
    with pytest.raises(Conflict, match="a_4000 belongs to a member of array a"):
        lab.client.submit("true", id="a_4000")
    with pytest.raises(Conflict, match="a job with the id a exists"):
        lab.client.submit("true", id="a", array="0-4999")
    with pytest.raises(Invalid, match="choose a shorter id"):
        lab.client.submit("true", id="x" * 198, array="0-10")
    lab.client.submit("true", id="a_04000", queue="closed")
    assert [job.id for job in lab.client.jobs()] == ["a_04000", "a", "a_5000"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"array": "0-100000"}, "at most 100000 members, and this one has 100001"),
        ({"array": "0-999999999"}, "at most 100000 members"),
        ({"array": "9-0"}, "the range 9-0 is empty"),
        ({"array": "0-9:0"}, "is empty"),
        ({"array": "0..9"}, "'0..9' is not an index or a range"),
        ({"array": ""}, "is not an index"),
        ({"array": "0-9%0"}, "how many may run at once"),
        ({"array": 10}, "such as 0-99"),
        ({"array": "%4"}, "gives only a cap"),
        ({"array": "0-2", "each": [{}, {}]}, "there is no row 2"),
        ({"each": []}, "each: .* at least 1"),
        ({"each": [{}, 3]}, "row 1 must be a JSON object"),
        ({"each": [{"x": float("nan")}]}, r"each\[0\].x: NaN"),
        ({"each": [{"x": "\0"}]}, r"each\[0\].x: text may not hold a NUL"),
        ({"each": [{}] * 100_001}, "at most 100000 members"),
        ({"array": "0-9", "cpus": 5000}, "could never run"),
    ],
)
def test_bad_arrays_are_refused(lab, options, words):
    with pytest.raises(Invalid, match=words):
        lab.client.submit("true", **options)
    assert not list(lab.client.jobs())


def test_rows_may_pass_the_limit_of_a_json_body_but_have_their_own(lab):
    rows = [{"text": "x" * 100_000, "n": n} for n in range(150)]
    array = lab.client.map("true", rows, queue="closed")
    assert [member.arguments for member in array.members(values=True)] == rows

    def post(*lines, **headers):
        return lab.http.post(
            "/v1/arrays", content="\r\n".join([json.dumps({"command": "true"}), *lines]), headers=headers
        )

    assert post(json.dumps({"text": "x" * 2**20})).status_code == 413
    assert "at most 100000 members" in post(*["{}"] * 100_001).json()["detail"]
    assert post().status_code == 400
    assert len({post("{}", "", "{}", **{"Idempotency-Key": "k"}).json()["id"] for _ in range(2)}) == 1


def test_a_program_can_be_run_as_an_array_whose_rows_must_meet_its_schema(lab):
    lab.client.push_program("fit", "true", arguments_schema={"type": "object", "required": ["rate"]})
    with pytest.raises(Invalid, match=r"row 1: .*rate"):
        lab.client.run_program("fit", each=[{"rate": 1}, {}])
    assert lab.client.run_program("fit", each=[{"rate": 1}, {"rate": 2}]).wait().members.succeeded == 2
    with pytest.raises(Invalid, match="a program is one job"):
        lab.client.push_program("fit", "true", array="0-9")
