"""The stand-in must behave as Ray does wherever the gateway can tell."""

import asyncio
import contextlib
import io
import zipfile

import pytest

from raygate.domain.names import random_name
from raygate.rayclient.cancel import CANCEL_SUFFIX, cancel, gated
from raygate.rayclient.client import RayClient
from raygate.rayclient.endpoint import Endpoint, token_header
from raygate.rayclient.errors import RayRefused, RayUnreachable
from tests.backends.configs import cluster_spec, configure
from tests.backends.contract import Contract, Site
from tests.support.stand_in import StandIn
from tests.support.stand_in_backend import StandInBackend
from tests.support.waiting import PATIENCE


class TestStandInBackend(Contract):
    @pytest.fixture(scope="class")
    @staticmethod
    def site():
        with StandIn() as stand_in:
            stand_in.tune(start_seconds=0.1, delete_seconds=0.1)
            yield Site(lambda: StandInBackend(stand_in.url, stand_in.control_port), cluster_spec(configure()))


async def eventually(check):
    while not (result := await check()):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return result


async def submit(ray, command, **fields):
    job_id = f"contract-{random_name(8)}"
    await ray.submit({"submission_id": job_id, "entrypoint": command} | fields)
    return job_id


async def once(ray, job_id, condition):
    async def check():
        return condition(job := await ray.job(job_id)) and job

    return await eventually(check)


async def ended(ray, job_id):
    """Its record and its log."""
    job = await once(ray, job_id, lambda job: job.ended)
    return job.record, b"".join([chunk async for chunk in ray.log(job_id, job.node, follow=False)]) if job.node else b""


async def a_job_runs_once_however_often_it_is_submitted(ray):
    command, env = "printenv WORD; seq 3; exit 42", {"env_vars": {"WORD": "first"}}
    job_id = await submit(ray, command, runtime_env=env)
    repeat = {"submission_id": job_id, "entrypoint": "echo second"}
    refusal = await ray.http.request("POST", "/api/jobs/", json=repeat)
    assert (refusal.status, f"Job with submission_id {job_id} already exists" in refusal.text) == (500, True)
    record, log = await ended(ray, job_id)
    await ray.submit(repeat)

    assert (record["status"], record["driver_exit_code"]) == ("FAILED", 42)
    assert record["error_type"] == "JOB_ENTRYPOINT_COMMAND_ERROR"
    first_line, rest = log.split(b"\n", 1)
    assert b"Runtime env is setting up." in first_line
    announcement = f"Running entrypoint for job {job_id}: {command}\n".encode()
    assert announcement in rest
    assert rest.replace(announcement, b"") == b"first\n1\n2\n3\n"
    assert (await ray.jobs())[job_id].record == record
    assert record.keys() == {
        *("type", "job_id", "submission_id", "driver_info", "status", "entrypoint", "message", "error_type"),
        *("start_time", "end_time", "metadata", "runtime_env"),
        *("driver_agent_http_address", "driver_node_id", "driver_exit_code"),
    }


async def a_followed_log_begins_at_the_start_each_time_and_a_stop_ends_the_job(ray):
    job_id = await submit(ray, "seq 3; sleep 600")
    job = await once(ray, job_id, lambda job: job.status == "RUNNING")
    for _ in range(2):
        log = b""
        async with contextlib.aclosing(ray.log(job_id, job.node, follow=True)) as chunks:
            while b"3\n" not in log.partition(b"1\n")[2]:
                log += await anext(chunks)
        assert b"Runtime env is setting up." in log
    await ray.stop(job_id)
    record, _ = await ended(ray, job_id)
    assert (record["status"], record["driver_exit_code"]) == ("STOPPED", None)


async def a_job_that_was_cancelled_ahead_of_its_submit_never_runs(ray):
    job_id = f"contract-{random_name(8)}"
    await cancel(ray, job_id)
    await ray.submit({"submission_id": job_id, "entrypoint": gated("seq 3")})
    record, log = await ended(ray, job_id)
    assert record["status"] == "FAILED"
    assert b"1\n2\n" not in log
    await once(ray, job_id + CANCEL_SUFFIX, lambda job: job.ended)


async def cancelling_adds_nothing_to_a_log(ray):
    job_id = await submit(ray, gated("seq 3"))
    _, before = await ended(ray, job_id)
    await cancel(ray, job_id)
    await once(ray, job_id + CANCEL_SUFFIX, lambda job: job.ended)
    assert (await ended(ray, job_id))[1] == before


async def a_job_needs_its_package(ray):
    package, name = io.BytesIO(), f"{random_name(8)}.zip"
    with zipfile.ZipFile(package, "w") as archive:
        archive.writestr("greeting", "hello\n")

    async def content():
        yield package.getvalue()

    record, _ = await ended(ray, await submit(ray, "true", runtime_env={"working_dir": f"gcs://missing-{name}"}))
    assert (record["status"], record["error_type"]) == ("FAILED", "RUNTIME_ENV_SETUP_FAILURE")
    assert record["driver_node_id"] is None

    assert (await ray.http.request("GET", f"/api/packages/gcs/{name}")).status == 404
    await ray.ensure_package(name, len(package.getvalue()), content)
    assert (await ray.http.request("GET", f"/api/packages/gcs/{name}")).status == 200
    record, log = await ended(ray, await submit(ray, "cat greeting", runtime_env={"working_dir": f"gcs://{name}"}))
    assert (record["status"], record["driver_exit_code"]) == ("SUCCEEDED", 0)
    assert b"hello\n" in log


async def what_is_unknown_or_wrong_is_refused(ray):
    assert await ray.session() == await ray.session() != ""
    assert await ray.job("never-submitted") is None
    with pytest.raises(RayUnreachable, match="404"):
        await ray.stop("never-submitted")
    with pytest.raises(RayRefused):
        await submit(ray, 7)
    assert (await ray.http.request("GET", "/api/jobs/", headers=token_header("wrong"))).status == 403


async def keeps_the_contract(endpoint):
    """All at once, as a real job takes seconds."""
    async with contextlib.AsyncExitStack() as stack:
        ray = RayClient(endpoint)
        stack.push_async_callback(ray.close)
        async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as tasks:
            for clause in (
                a_job_runs_once_however_often_it_is_submitted,
                a_followed_log_begins_at_the_start_each_time_and_a_stop_ends_the_job,
                a_job_that_was_cancelled_ahead_of_its_submit_never_runs,
                cancelling_adds_nothing_to_a_log,
                a_job_needs_its_package,
                what_is_unknown_or_wrong_is_refused,
            ):
                tasks.create_task(clause(ray))


@pytest.mark.slow
def test_ray_keeps_the_jobs_contract(ray_head):
    asyncio.run(keeps_the_contract(Endpoint(url=ray_head.url, headers=token_header(ray_head.token))))


def test_the_stand_in_keeps_the_jobs_contract(stand_in):
    asyncio.run(StandInBackend(stand_in.url, stand_in.control_port).ensure("one", None, "token"))
    asyncio.run(keeps_the_contract(Endpoint(url=f"{stand_in.url}/one", headers=token_header("token"))))
