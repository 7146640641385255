"""Pipelines, and dependencies between any jobs."""

import contextlib
import time

import pytest

from raygate.sdk.errors import Conflict, Invalid
from raygate.store.jobs import jobs
from tests.support.gateway import log_of, reaches
from tests.support.storage import database_of


def states(pipeline):
    return {member.step: member.state for member in pipeline.members()}


def test_a_job_waits_for_another_without_blocking_its_queue(lab):
    first = lab.client.submit("hold", id="first")
    second = lab.client.submit("hold", id="second", after=first, queue="narrow")
    info = second.info()
    assert (info.state, info.reason, info.position) == ("queued", "waiting for job first to succeed", None)
    assert lab.client.forecast("true", after=[first]).reason == info.reason
    assert lab.client.submit("true", queue="narrow").wait().state == "succeeded"

    ended = lab.finish("first", {"best": 3})
    assert lab.inside("second").get("/v1/attempt/inputs").json() == {"first": {"best": 3}}
    with pytest.raises(Conflict, match="job second still needs job first"):
        first.delete()
    with contextlib.closing(database_of(lab.gateway)) as db, db.maintenance(snapshot=True) as tx:
        assert jobs.by_id(tx, lab.project, "first").seq not in jobs.ended_before(tx, time.time(), 1000)
    assert lab.finish("second").started_at > ended.ended_at

    first.delete()
    with pytest.raises(Invalid, match="unknown job 'first'"):
        second.rerun()


@pytest.mark.parametrize("already", [False, True])
@pytest.mark.parametrize(
    ("ending", "runs"),
    [("succeeded", {"after", "after_any"}), *((bad, {"after_any", "after_failure"}) for bad in ("failed", "stopped"))],
)
def test_each_condition_with_each_ending(lab, ending, runs, already):
    needed = lab.client.submit(f"hold; exit {int(ending == 'failed')}")

    def end():
        needed.stop() if ending == "stopped" else lab.stand_in.release(needed.id)
        assert needed.wait().state == ending

    if already:
        end()
    waiting = {name: lab.client.submit("true", **{name: [needed]}) for name in ("after", "after_any", "after_failure")}
    if not already:
        end()
    for name, job in waiting.items():
        info = job.wait()
        assert (info.state, info.attempts) == (("succeeded", 1) if name in runs else ("stopped", 0))
        assert name in runs or info.reason.startswith(f"skipped: job {needed.id} ")


def test_a_dependency_must_be_a_job_of_the_project(lab):
    lab.client.submit("true", id="prepare")
    lab.gateway.client().submit("true", id="elsewhere")
    with pytest.raises(Invalid, match="after_any: unknown job 'prepar'; did you mean 'prepare'"):
        lab.client.submit("true", after_any="prepar")
    with pytest.raises(Invalid, match="unknown job 'elsewhere'"):
        lab.client.submit("true", after="elsewhere")


def test_results_are_handed_from_step_to_step(lab):
    outside = lab.client.submit("hold", id="outside")
    steps = {
        "pick": {"after": ["train"]},
        "train": {"after": "prepare", "each": [{"rate": 1}, {"rate": 2}]},
        "prepare": {},
    }
    pipeline = lab.client.submit("hold", id="hand", steps=steps, after=outside, arguments={"seed": 7})
    assert (pipeline.info().command, pipeline.info().reason) == (
        "pipeline: pick, train, prepare",
        "waiting for job outside to succeed",
    )
    assert [(step.step, step.after) for step in pipeline.members()] == [
        ("prepare", {}),
        ("train", {"prepare": "after"}),
        ("pick", {"train": "after"}),
    ]
    lab.finish("outside", 0)
    lab.finish("hand_prepare", "data")
    member = lab.inside("hand_train_1")
    assert member.get("/v1/attempt/inputs").json() == {"outside": 0, "prepare": "data"}
    assert member.get("/v1/attempt/arguments").json() == {"seed": 7, "rate": 2}
    lab.finish("hand_train_1", 0.2)
    assert lab.client.job("hand_pick").info().reason == "waiting for job hand_train to succeed"
    lab.finish("hand_train_0", 0.1)
    assert lab.inside("hand_pick").get("/v1/attempt/inputs").json() == {"outside": 0, "train": [0.1, 0.2]}
    lab.finish("hand_pick", "best")
    assert pipeline.result() == {"prepare": "data", "train": [0.1, 0.2], "pick": "best"}
    assert list(pipeline.results()) == ["data", [0.1, 0.2], "best"]

    lab.client.job("hand_pick").rerun("alone")
    assert lab.inside("alone").get("/v1/attempt/inputs").json() == {"outside": 0, "train": [0.1, 0.2]}
    lab.finish("alone")
    pipeline.delete()
    assert lab.http.get("/v1/jobs/hand_train_0").status_code == 404


def test_a_failed_step_skips_what_needs_it(lab):
    steps = {
        "a": {"command": "echo broken; exit 7"},
        "b": {"after": "a", "array": "0-2"},
        "c": {"after": "b"},
        "tidy": {"after_any": "c"},
        "alert": {"after_failure": "c"},
    }
    pipeline = lab.client.submit("true", id="skip", steps=steps)
    info = pipeline.wait()
    assert (info.state, info.exit_code) == ("failed", 7)
    assert info.reason == "1 of 5 steps failed; skip_a: the command exited with code 7"
    assert info.progress.message == "2 of 5 succeeded, 1 failed, 2 skipped"
    assert states(pipeline) == {
        "a": "failed",
        "b": "stopped",
        "c": "stopped",
        "tidy": "succeeded",
        "alert": "succeeded",
    }
    assert lab.client.job("skip_b_2").info().reason.startswith("skipped: job skip_a failed")
    assert {lab.client.job(name).info().cause for name in ("skip_b", "skip_b_2", "skip_c")} == {"skipped"}
    assert lab.client.job("skip_b").info().progress.message.endswith("succeeded, 3 skipped")
    assert "Cause: skipped" in lab.http.get("/jobs/skip_c").text
    lab.cli("wait skip_c", code=120)
    on_rays_wire = lab.http.get("/api/jobs/skip_c").json()
    assert (on_rays_wire["status"], on_rays_wire["error_type"]) == ("STOPPED", None)
    assert log_of(pipeline) == "\n[raygate] skip_a failed\nbroken\n"


def test_a_step_for_a_failure_that_never_comes_does_not_fail_the_pipeline(lab):
    pipeline = lab.client.submit("true", steps={"work": {}, "alert": {"after_failure": "work"}})
    assert pipeline.result() == {"work": None, "alert": None}
    assert states(pipeline) == {"work": "succeeded", "alert": "stopped"}


def test_a_step_that_a_user_stops_stops_the_pipeline_from_succeeding(lab):
    pipeline = lab.client.submit("hold", id="cut", steps={"a": {}, "b": {"after": "a"}})
    lab.client.job("cut_b").stop()
    lab.finish("cut_a")
    assert (pipeline.wait().state, pipeline.info().reason) == ("stopped", "1 of 2 steps was stopped")


def test_a_stopped_pipeline_starts_no_further_step(lab):
    steps = {"a": {"array": "0-999%2"}, "tidy": {"after_any": "a"}, "alert": {"after_failure": "a"}}
    pipeline = lab.client.submit("hold", id="halt", steps=steps)
    for member in ("halt_a_0", "halt_a_1"):
        reaches(lab.client.job(member), "running")
    assert pipeline.stop().state == "stopping"
    assert (pipeline.wait().state, pipeline.info().reason) == ("stopped", "stopped by ada")
    assert sorted(lab.started("halt")) == ["halt_a_0", "halt_a_1"]


def test_a_pipeline_whose_own_dependency_fails_is_skipped_whole(lab):
    needed = lab.client.submit("exit 1")
    pipeline = lab.client.submit("true", id="never", steps={"a": {}, "b": {"after_any": "a"}}, after=needed)
    assert pipeline.wait().reason.startswith(f"skipped: job {needed.id} failed")
    assert (states(pipeline), lab.started("never")) == ({"a": "stopped", "b": "stopped"}, [])
    assert {pipeline.info().cause, *(step.cause for step in pipeline.members())} == {"skipped"}


def test_a_rerun_of_what_failed_repeats_no_step_or_member_that_succeeded(lab):
    steps = {"a": {"array": "0-1"}, "b": {"after": "a"}, "c": {"after": "b", "array": "0-1"}, "d": {"after": "c"}}
    first = lab.client.submit("hold", id="one", steps=steps)
    for name, result in (("a_0", 0), ("a_1", 1), ("b", "b"), ("c_1", "c1")):
        lab.finish(f"one_{name}", result)
    lab.client.job("one_c_0").stop()
    first.wait()

    second = first.rerun("two", failed=True)
    assert lab.inside("two_c_0").get("/v1/attempt/inputs").json() == {"b": "b"}
    lab.finish("two_c_0", "c0")
    lab.finish("two_d", "d")
    assert second.result() == {"a": [0, 1], "b": "b", "c": ["c0", "c1"], "d": "d"}
    assert lab.started("two") == ["two_c_0", "two_d"]


def test_a_rerun_of_what_failed_repeats_what_ran_after_it_and_skips_handlers(lab):
    steps = {
        "good": {},
        "unneeded": {"after_failure": "good"},
        "untouched": {"after_any": ["good", "unneeded"]},
        "bad": {"command": "cat mended"},
        "wide": {"command": "hold", "array": "0-1"},
        "summary": {"after_any": "wide", "after": "good"},
        "publish": {"after": "summary", "array": "0-1"},
        "partial": {"command": "hold", "array": "0-1", "after_any": "bad"},
        "skipped": {"after": "bad"},
        "tidy": {"after_any": "skipped"},
        "alert": {"after_failure": "bad"},
        "alerts": {"after_failure": "wide", "array": "0-1"},
        "escalate": {"after": "alert"},
    }
    handlers = {"alert", "alerts_0", "alerts_1", "escalate"}
    repeated = {"bad", "wide_1", "summary", "publish_0", "publish_1", "partial_0", "partial_1", "tidy"}

    def ran(pipeline, state):
        """Let member 0 of each held array succeed, and member 1 only if the whole is to. Returns what started."""
        for array in (f"{pipeline.id}_wide", f"{pipeline.id}_partial"):
            lab.stand_in.release(f"{array}_0")
            reaches(second := lab.client.job(f"{array}_1"), "running")
            lab.stand_in.release(second.id) if state == "succeeded" else second.stop()
        assert pipeline.wait().state == state
        return {job_id.removeprefix(f"{pipeline.id}_") for job_id in lab.started(f"{pipeline.id}_")}

    lab.cli.write("other", "")
    first = lab.client.submit("true", id="broken", steps=steps, working_dir=lab.cli.folder)
    assert ran(first, "failed") == {"good", "untouched", "wide_0"} | repeated | handlers
    again = first.rerun("still", failed=True)
    assert ran(again, "failed") == repeated | handlers

    lab.cli.write("mended", "")
    third = again.rerun("whole", failed=True, working_dir=lab.cli.folder)
    assert ran(third, "succeeded") == repeated | {"skipped"}
    skipped = {step.step for step in third.members() if step.reason.startswith("skipped")}
    assert skipped == {"unneeded", "alert", "alerts", "escalate"}


def test_steps_inherit_the_defaults_and_their_variables_stay_hidden(lab, tmp_path):
    for name in ("shared", "own"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(f"{name}\n")
    steps = {"a": {}, "b": {"env": {"B": "step's secret"}, "working_dir": tmp_path / "own", "retries": 0}}
    env = {"A": "shared secret", "B": "default"}
    command = "cat file; printenv A; printenv B"
    pipeline = lab.client.submit(command, steps=steps, env=env, working_dir=tmp_path / "shared", retries=2)
    for run in (pipeline, pipeline.rerun()):
        assert run.wait().spec["runtime_env"]["env_vars"] == env
        assert log_of(lab.client.job(f"{run.id}_a")) == "shared\nshared secret\ndefault\n"
        assert log_of(lab.client.job(f"{run.id}_b")) == "own\nshared secret\nstep's secret\n"
    assert [lab.client.job(step.id).info().spec["retries"] for step in pipeline.members()] == [2, 0]
    with contextlib.closing(database_of(lab.gateway)) as db, db.maintenance(snapshot=True) as tx:
        for table in ("jobs", "job_values"):
            assert " secret" not in str(tx.connection.exec_driver_sql(f"SELECT * FROM {table}").all())


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ({"a": {"after": "c"}, "b": {"after": "a"}, "c": {"after_any": "b"}}, "cycle: a after c after b after a"),
        ({"a": {"after": "a"}}, "cycle: a after a"),
        ({"prepare": {}, "b": {"after": "prepar"}}, "steps.b: unknown step 'prepar'; did you mean 'prepare'"),
        ({"a": {}, "b": {"retires": 1}}, "step b: unknown key 'retires'; did you mean 'retries'"),
        ({"a": {}, "b": {"cpus": 5000}}, "step b: the job could never run"),
        ({"a": {}, "b": {"secrets": ["ABSENT"]}}, "step b: .*ABSENT"),
        ({"a": {"id": "x"}}, "step a has `id`"),
        ({"a": {"steps": {"b": {}}}}, "step a has `steps`"),
        ({"a/b": {}}, "cannot name a step"),
        ({"a": "python a.py"}, "step a must hold keys with values"),
        ({}, "at least one step"),
        ({f"s{n}": {} for n in range(1001)}, "at most 1000 steps"),
        ({"a": {"array": "1-60000"}, "b": {"array": "1-60000"}}, "at most 100000 members"),
        ({"a": {"array": "0-9"}, "a_3": {}}, "p_a_3 belongs to a member of array p_a"),
        ({"a_3": {}, "a": {"array": "0-9"}}, "a member would get the id p_a_3"),
    ],
)
def test_a_pipeline_is_checked_whole_before_anything_is_stored(lab, steps, words):
    with pytest.raises((Invalid, Conflict), match=words):
        lab.client.submit("true", id="p", steps=steps)
    assert [lab.http.get(f"/v1/jobs/{job_id}").status_code for job_id in ("p", "p_a")] == [404, 404]


def test_a_step_needs_a_command_and_a_free_id(lab):
    with pytest.raises(Invalid, match="step a: command: it is missing"):
        lab.client.submit(steps={"a": {}})
    lab.client.submit("true", id="q_a")
    with pytest.raises(Conflict, match="a member would get the id q_a"):
        lab.client.submit("true", id="q", steps={"a": {}})
