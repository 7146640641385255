import json

import pytest

from tests.support.terminal import Terminal

pytestmark = pytest.mark.slow

PIPELINE = """\
steps:
  prepare: {command: "flow:prepare"}
  train: {command: "flow:train", after: [prepare], each: [{rate: 1}, {rate: 2}]}
  report: {command: "flow:report", after_any: [train]}
  alert: {command: "flow:note", after_failure: [train]}
"""
CODE = """\
import os, pathlib, raygate_job

def note():
    with open(os.environ["RUNS"], "a") as runs:
        print(os.environ["RAYGATE_JOB_ID"], file=runs)

def prepare():
    note()
    return {"rows": 10}

def train(rate):
    note()
    if os.environ["RAYGATE_ARRAY_INDEX"] == "1" and not pathlib.Path(os.environ["RUNS"] + ".mended").exists():
        raise SystemExit(3)
    return raygate_job.inputs()["prepare"]["rows"] * rate

def report():
    note()
    return max(filter(None, raygate_job.inputs()["train"]))
"""


def test_a_pipeline_fails_at_one_step_and_its_rerun_repeats_that_and_what_ran_after_it(gateway, tmp_path):
    cli, runs = Terminal(tmp_path, gateway), tmp_path / "runs"
    cli.write("pipeline.yaml", PIPELINE)
    cli.write("flow.py", CODE)
    failed = cli(f"run -f pipeline.yaml --id first --env RUNS={runs}", code=3)
    assert "first_train_1: the command exited with code 3" in failed.stderr
    assert cli.column("ls --members first", "STATE") == ["succeeded", "failed", "succeeded", "succeeded"]

    runs.with_suffix(".mended").touch()
    cli("rerun first --failed --id second")
    result = json.loads(cli("result second").stdout)
    assert result == {"prepare": {"rows": 10}, "train": [10, 20], "report": 20, "alert": None}
    first = [f"first_{step}" for step in ("alert", "prepare", "report", "train_0", "train_1")]
    assert sorted(runs.read_text().split()) == [*first, "second_report", "second_train_1"]
