"""What Ray's own clients see alike on Ray and on Raygate. The jobs run side by side, and each test looks at one."""

import asyncio
import json
import re
import time
from types import SimpleNamespace

import pytest
from ray.job_submission import JobStatus, JobType

from tests.support.packages import zip_of

MAIN = """
import json, os, ray, helpers
ray.init()
task = ray.remote(num_cpus=0)(lambda: [os.environ["GREETING"], helpers.WORD, open("data.txt").read()])
in_task = ray.get(task.remote())
metadata = ray.get_runtime_context().worker.core_worker.get_job_config().metadata
print("saw", json.dumps([in_task, sorted(os.listdir()), metadata["team"], metadata["job_name"]]))
"""
METADATA = {"team": "vision", "job_name": "a name"}


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    files = {"work/main.py": MAIN, "work/data.txt": "data", "work/big.bin": "", "helpers/__init__.py": "WORD = 'help'"}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    return folder


@pytest.fixture(scope="module")
def jobs(target, code, threads):
    runtime_env = {
        "working_dir": str(code / "work"),
        "py_modules": [str(code / "helpers")],
        "excludes": ["*.bin"],
        "env_vars": {"GREETING": "hello"},
    }
    reserved = {"entrypoint_num_cpus": 0.5, "entrypoint_num_gpus": 0, "entrypoint_memory": 2**20}
    by_cli = target.new_id()
    options = ["--submission-id", by_cli, "--working-dir", code / "work", "--metadata-json", json.dumps(METADATA)]
    return SimpleNamespace(
        began=time.time(),
        full=target.submit("python main.py", runtime_env=runtime_env, metadata=METADATA, **reserved),
        failing=target.submit("echo out; echo trouble >&2; exit 42", submission_id=f"with space {target.new_id()}"),
        endless=target.submit("echo began; sleep 600"),
        cli_id=by_cli,
        # In one write, since Ray may put a line of its own between any two.
        cli=threads.submit(target.cli, "submit", *options, "--", "sh", "-c", "echo $(cat data.txt) and more"),
        cli_failing=threads.submit(target.cli, "submit", "--", "sh", "-c", "exit 42"),
        cli_detached=threads.submit(target.cli, "submit", "--no-wait", "--", "sleep", "600"),
    )


def test_the_version(target):
    for path in ("/api/version", "/api/ray/version"):
        version = target.http.get(path).json()
        assert version.keys() == {"version", "ray_version", "ray_commit", "session_name"}
        assert version["version"] == "4"
    assert target.client.get_version() == "4"


def test_a_job_gets_its_code_variables_and_metadata(target, jobs):
    assert target.ended(jobs.full).status == JobStatus.SUCCEEDED, target.client.get_job_logs(jobs.full)
    saw = re.search(r"^saw (.*)$", target.client.get_job_logs(jobs.full), re.MULTILINE)[1]
    in_task, files, *metadata = json.loads(saw)
    assert in_task == ["hello", "help", "data"]
    assert [name for name in files if name != "__pycache__"] == ["data.txt", "main.py"]
    assert metadata == ["vision", "a name"]


def test_the_record_of_a_job(target, jobs):
    info = target.ended(jobs.full)
    assert re.fullmatch(r"raysubmit_[A-Za-z0-9]{16}", info.submission_id)
    assert (info.type, info.entrypoint, info.metadata) == (JobType.SUBMISSION, "python main.py", METADATA)
    assert (info.error_type, info.driver_exit_code) == (None, 0)
    assert info.runtime_env["env_vars"] == {"GREETING": "hello"}
    assert re.fullmatch(r"gcs://_ray_pkg_[0-9a-f]{16}\.zip", info.runtime_env["working_dir"])
    assert int(jobs.began) <= info.start_time / 1000 <= info.end_time / 1000 <= time.time()
    assert (info.driver_info.id, info.driver_info.node_ip_address) == (info.job_id, "127.0.0.1")
    assert info.driver_node_id and info.driver_agent_http_address.startswith("http://")
    assert target.client.get_job_info(info.job_id) == info
    assert info in target.client.list_jobs()


def test_a_failed_job(target, jobs):
    info = target.ended(jobs.failing)
    assert (info.status, info.driver_exit_code) == (JobStatus.FAILED, 42)
    assert info.error_type == "JOB_ENTRYPOINT_COMMAND_ERROR"
    assert (info.job_id, info.driver_info) == (None, None)
    assert "code 42" in info.message
    for text in (info.message, target.client.get_job_logs(jobs.failing)):
        assert [line for line in text.splitlines() if line in ("out", "trouble")] == ["out", "trouble"]
    assert target.client.stop_job(jobs.failing) is False


def test_a_taken_id(target, jobs):
    with pytest.raises(RuntimeError, match=rf"(?s)code 500.*Job with submission_id {jobs.full} already exists"):
        target.submit("true", submission_id=jobs.full)
    assert "already exists" in target.post(job_id=jobs.full).text


def test_tailing_stopping_and_deleting(target, jobs):
    async def tail_and_stop():
        text, stopped = "", False
        async for lines in target.client.tail_job_logs(jobs.endless):
            text += lines
            if "began" in text.splitlines() and not stopped:
                assert target.client.get_job_status(jobs.endless) == JobStatus.RUNNING
                with pytest.raises(RuntimeError, match="non-terminal state"):
                    target.client.delete_job(jobs.endless)
                stopped = target.client.stop_job(jobs.endless)
                assert stopped is True
        return text

    assert asyncio.run(tail_and_stop()).splitlines().count("began") == 1
    info = target.client.get_job_info(jobs.endless)
    assert (info.status, info.driver_exit_code, info.error_type) == (JobStatus.STOPPED, None, None)
    assert target.client.delete_job(jobs.endless) is True
    assert jobs.endless not in [job.submission_id for job in target.client.list_jobs()]


@pytest.mark.parametrize("call", ["get_job_info", "get_job_logs", "stop_job", "delete_job"])
def test_an_unknown_job(target, call):
    with pytest.raises(RuntimeError, match="code 404: Job absent does not exist"):
        getattr(target.client, call)("absent")


def test_the_tail_of_an_unknown_job(target):
    with pytest.raises(Exception, match="404"):
        asyncio.run(anext(target.client.tail_job_logs("absent")))


def test_a_package_is_known_once_it_is_put(target):
    name = f"_ray_pkg_{target.new_id()}.zip"
    absent = target.http.get(f"/api/packages/gcs/{name}")
    assert (absent.status_code, absent.text) == (404, f"Package gcs://{name} does not exist")
    assert target.http.put(f"/api/packages/gcs/{name}", content=zip_of({"a": ""})).status_code == 200
    assert target.http.get(f"/api/packages/gcs/{name}").status_code == 200


@pytest.mark.parametrize("body", [{"entrypoint": None}, {"entrypoint": 1}, {"surplus": 1}, {"metadata": {"a": 1}}])
def test_a_missing_mistyped_or_unknown_field(target, body):
    refused = target.post(**body)
    assert refused.status_code == 400
    assert refused.headers["Content-Type"].startswith("text/plain")


@pytest.mark.parametrize("path", ["/api/jobs", "/api/jobs/any/"])
def test_slashes_are_exact(target, path):
    assert target.http.get(path).status_code == 404


@pytest.mark.parametrize(("header", "status"), [("Authorization", 200), ("X-Ray-Authorization", 200), ("Other", 401)])
def test_where_a_token_may_be(target, header, status):
    request = target.http.build_request("GET", "/api/jobs/")
    request.headers[header] = request.headers.pop("Authorization")
    assert target.http.send(request).status_code == status


def test_the_cli_submits_follows_and_reads_back(target, jobs, threads):
    submitted = jobs.cli.result()
    assert submitted.returncode == 0, submitted.stderr
    assert "data and more\n" in submitted.stdout
    assert f"Job '{jobs.cli_id}' succeeded" in submitted.stdout

    status, logs, listed = threads.map(
        lambda words: target.cli(*words), [("status", jobs.cli_id), ("logs", jobs.cli_id), ("list",)]
    )
    assert f"Job '{jobs.cli_id}' succeeded" in status.stdout
    assert "data and more\n" in logs.stdout
    assert jobs.cli_id in listed.stdout
    assert "deleted successfully" in target.cli("delete", jobs.cli_id).stdout


def test_the_cli_exits_with_1_for_a_failed_job(jobs):
    failed = jobs.cli_failing.result()
    assert failed.returncode == 1
    assert "code 42" in failed.stdout


def test_the_cli_detaches_and_stops(target, jobs):
    job_id = re.search(r"Job '(\w+)' submitted successfully", jobs.cli_detached.result().stdout)[1]
    assert f"Job '{job_id}' was stopped" in target.cli("stop", job_id).stdout
