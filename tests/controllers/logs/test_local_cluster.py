"""A cluster that Raygate starts gives stacks as it is, and is not deleted before its workers' output is kept."""

import re

import pytest

from tests.support.waiting import until

pytestmark = [pytest.mark.ray, pytest.mark.slow]

WAITS = """
import os, ray, time

@ray.remote
def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.1)
    print("last words", end="", flush=True)

def main(path):
    ray.get(wait_for.remote(path))
"""


def test_a_task_is_seen_while_it_runs_and_its_last_words_outlive_the_cluster(start_gateway, tmp_path):
    config = {"backends": {"local": {"type": "local", "cpu": 2}}, "profiles": {"default": {"idle_timeout": 0}}}
    client, go = start_gateway(config).client(), tmp_path / "go"
    (tmp_path / "waits.py").write_text(WAITS)
    job = client.submit("waits:main", arguments={"path": str(go)}, working_dir=tmp_path)
    [task] = until(lambda: [stack for stack in job.stack().stacks if "wait_for (waits.py:" in stack.text], job.stack)
    go.touch()
    assert job.wait().state == "succeeded"
    until(lambda: not client.clusters())
    assert re.fullmatch(r"task wait_for, pid \d+, node 127.0.0.1", task.processes[0])
    assert b"".join(job.worker_logs()).decode() == f"[{task.processes[0]}] last words\n"
