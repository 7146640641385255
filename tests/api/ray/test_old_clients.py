"""The real clients of older versions of Ray, in a shell that has run `eval "$(raygate env)"`. None starts a cluster."""

import json
import os
import shlex

import pytest

from tests.support.ray_versions import python_of
from tests.support.stand_in import roomy
from tests.support.terminal import Terminal

_PROGRAM = """
import asyncio, json, os
from ray.job_submission import JobSubmissionClient

client = JobSubmissionClient(os.environ["RAYGATE_ADDRESS"], headers=json.loads(os.environ["RAY_JOB_HEADERS"]))
job = client.submit_job(entrypoint="cat data.txt", runtime_env={"working_dir": "from-python"})

async def tail():
    return "".join([message async for message in client.tail_job_logs(job)])

seen = [asyncio.run(tail()), client.get_job_logs(job), client.get_job_status(job), len(client.list_jobs())]
print(json.dumps([*seen, client.stop_job(job), client.delete_job(job), os.environ.get("RAY_ADDRESS")]))
"""


@pytest.mark.parametrize(
    "version",
    [
        pytest.param("2.9", marks=pytest.mark.slow),
        pytest.param("2.35", marks=pytest.mark.slow),
        pytest.param("2.48", marks=pytest.mark.slowest),
    ],
)
def test_the_command_and_the_client_upload_submit_and_tail(version, start_gateway, stand_in, tmp_path):
    programs = python_of(version).parent
    user = Terminal(tmp_path, start_gateway(roomy(), prepare=stand_in.prepare))
    user.write("from-shell/data.txt", "sent by the command\n")
    user.write("from-python/data.txt", "sent by the client\n")
    user.write("program.py", _PROGRAM)

    done = user.shell(f"""
        PATH={shlex.quote(str(programs))}{os.pathsep}$PATH
        eval "$(raygate env)"
        ray job submit --submission-id old --working-dir from-shell -- cat data.txt
        python program.py
    """)

    assert done.returncode == 0, done.stderr
    assert "sent by the command" in done.stdout.splitlines()
    assert "Job 'old' succeeded" in done.stdout
    log = "sent by the client\n"
    assert json.loads(done.stdout.splitlines()[-1]) == [log, log, "SUCCEEDED", 2, False, True, None]
    assert f"with Ray {version}." in done.stderr
    assert user.variables["RAYGATE_TOKEN"] not in done.stderr
