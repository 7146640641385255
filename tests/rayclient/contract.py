"""What the gateway expects of a cluster. Every version of Ray must do it, and the stand-in too."""

import asyncio
import contextlib
import io
import re
import zipfile

import pytest

from raygate.domain.names import random_name
from raygate.rayclient.cancel import CANCEL_SUFFIX, cancel, guarded
from raygate.rayclient.client import RayClient
from raygate.rayclient.driver_log import DriverLog, with_log_writer
from raygate.rayclient.endpoint import token_header
from raygate.rayclient.errors import LogMissing, RayRefused, RayUnreachable
from raygate.rayclient.log_writer import ENDED, PART_SIZE
from raygate.rayclient.versions import Feature
from tests.support.waiting import PATIENCE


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
    original = DriverLog(job_id, job.node).read_original(ray)
    return job.record, b"".join([chunk async for chunk in original]) if job.node else b""


def printed(log, record):
    """Without Ray's own lines, which its older versions do not write."""
    log = re.sub(rb"\A[^\n]*Runtime env is setting up\.[^\n]*\n", b"", log)
    return log.replace(f"Running entrypoint for job {record['submission_id']}: {record['entrypoint']}\n".encode(), b"")


def numbers(count):
    return b"".join(b"%d\n" % number for number in range(1, count + 1))


async def a_drivers_node_is_listed_and_its_files_are_found_by_a_glob(ray):
    job = await once(ray, await submit(ray, "true"), lambda job: job.ended)
    assert re.fullmatch(r"[\d.]+", (await ray.nodes())[job.node])
    name = f"job-driver-{job.record['submission_id']}.log"
    assert await ray.log_names(job.node, f"**/[ij]{name[1:-2]}??") == [name]


async def a_job_runs_once_however_often_it_is_submitted(ray):
    command, env = "printenv WORD; seq 3; exit 42", {"env_vars": {"WORD": "first"}}
    job_id = await submit(ray, command, runtime_env=env)
    repeat = {"submission_id": job_id, "entrypoint": "echo second"}
    refusal = await ray.http.request("POST", "/api/jobs/", json=repeat)
    assert (refusal.status, f"Job with submission_id {job_id} already exists" in refusal.text) == (500, True)
    record, log = await ended(ray, job_id)
    await ray.submit(repeat)

    assert (record["status"], record["driver_exit_code"]) == ("FAILED", 42)
    assert printed(log, record) == b"first\n1\n2\n3\n"
    assert (await ray.jobs())[job_id].record == {key: value for key, value in record.items() if key != "runtime_env"}
    assert record.keys() == {
        *("type", "job_id", "submission_id", "driver_info", "status", "entrypoint", "message", "error_type"),
        *("start_time", "end_time", "metadata", "runtime_env"),
        *("driver_agent_http_address", "driver_node_id", "driver_exit_code"),
    }


async def submit_with_writer(ray, command):
    job_id = f"contract-{random_name(8)}"
    await ray.submit(with_log_writer({"submission_id": job_id, "entrypoint": guarded(command)}))
    return job_id, (await once(ray, job_id, lambda job: job.node)).node


async def read_until(ray, log, condition):
    content = bytearray()

    async def check():
        with contextlib.suppress(LogMissing):
            content.extend(await log.read(ray))
        return condition(content)

    await eventually(check)
    return bytes(content)


async def a_log_is_read_while_it_grows_and_a_stop_ends_the_job(ray):
    job_id, node = await submit_with_writer(ray, "echo one; sleep 0.3; seq 3000; sleep 0.3; echo last; sleep 600")
    log = DriverLog(job_id, node)
    content = await read_until(ray, log, lambda content: b"3000\nlast\n" in content)
    await ray.stop(job_id)
    content += await read_until(ray, log, lambda _: log.phase == ENDED)
    record, original = await ended(ray, job_id)
    assert (record["status"], record["driver_exit_code"]) == ("STOPPED", None)
    assert content == original
    assert printed(content, record) == b"one\n" + numbers(3000) + b"last\n"


async def a_log_is_read_from_any_offset_in_its_parts_or_in_rays_own_file(ray):
    job_id, node = await submit_with_writer(ray, "seq 400000")
    log = DriverLog(job_id, node)
    content = await read_until(ray, log, lambda _: log.phase == ENDED)
    assert printed(content, (await ray.job(job_id)).record) == numbers(400_000)
    for offset in (1, PART_SIZE - 1, PART_SIZE, len(content)):
        rest = DriverLog(job_id, node, offset)
        assert await read_until(ray, rest, lambda _, rest=rest: rest.phase == ENDED) == content[offset:]
        original = DriverLog(job_id, node, offset).read_original(ray)
        assert b"".join([chunk async for chunk in original]) == content[offset:]


async def an_ended_job_can_be_deleted(ray):
    job_id = await submit(ray, guarded("seq 3"))
    assert (await ended(ray, job_id))[0]["status"] == "SUCCEEDED"
    for _ in range(2):
        await ray.delete(job_id)
    assert await ray.job(job_id) is None
    assert job_id not in await ray.jobs()


async def a_job_that_was_cancelled_ahead_of_its_submit_never_runs(ray):
    job_id = f"contract-{random_name(8)}"
    await cancel(ray, job_id)
    await ray.submit({"submission_id": job_id, "entrypoint": guarded("seq 3")})
    record, log = await ended(ray, job_id)
    assert record["status"] == "FAILED"
    assert b"1\n2\n" not in log
    await once(ray, job_id + CANCEL_SUFFIX, lambda job: job.ended)


async def cancelling_adds_nothing_to_a_log(ray):
    job_id = await submit(ray, guarded("seq 3"))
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
    assert (record["status"], record["message"].startswith("runtime_env setup failed")) == ("FAILED", True)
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
    node = (await ended(ray, await submit(ray, "true")))[0]["driver_node_id"]
    with pytest.raises(LogMissing):
        await ray.log_file(node, "job-driver-never-submitted.log")
    has_tokens = (await ray.version()).has(Feature.TOKENS)
    assert await ray.checks_tokens() is has_tokens
    stranger = await ray.http.request("GET", "/api/jobs/", headers=token_header("wrong"))
    assert stranger.status == (403 if has_tokens else 200)


async def keeps_the_contract(endpoint):
    """All at once, as a real job takes seconds."""
    async with RayClient(endpoint) as ray, asyncio.timeout(PATIENCE), asyncio.TaskGroup() as tasks:
        for clause in (
            a_job_runs_once_however_often_it_is_submitted,
            a_drivers_node_is_listed_and_its_files_are_found_by_a_glob,
            a_log_is_read_while_it_grows_and_a_stop_ends_the_job,
            a_log_is_read_from_any_offset_in_its_parts_or_in_rays_own_file,
            an_ended_job_can_be_deleted,
            a_job_that_was_cancelled_ahead_of_its_submit_never_runs,
            cancelling_adds_nothing_to_a_log,
            a_job_needs_its_package,
            what_is_unknown_or_wrong_is_refused,
        ):
            tasks.create_task(clause(ray))
