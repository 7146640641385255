"""The real log writer and its reader, with a folder in place of Ray's dashboard."""

import asyncio
import contextlib
import os
import random
import subprocess
import sys

import pytest

from raygate.rayclient.driver_log import DriverLog, with_log_writer
from raygate.rayclient.errors import LogMissing
from raygate.rayclient.log_writer import ENDED, EXITED, PART_SIZE, TRUNCATED, records
from tests.support.waiting import until

# Like Ray's supervisor, it outlives the command until it is told to go.
SUPERVISOR = "import subprocess, sys; subprocess.call(sys.argv[1], shell=True, stdin=int(sys.argv[2])); input()"


class Dashboard:
    def __init__(self, folder):
        self.folder = folder
        self.sent = 0
        self.requests = 0

    async def log_file(self, node, filename, lines, limit):
        self.requests += 1
        if not (self.folder / filename).exists():
            raise LogMissing(filename)
        found = (self.folder / filename).read_bytes().splitlines(keepends=True)
        content = b"".join(found[-lines:] if lines > 0 else found)
        self.sent += len(content)
        return content

    def read_until(self, log, condition):
        content = bytearray()

        def check():
            with contextlib.suppress(LogMissing):
                content.extend(asyncio.run(log.read(self)))
            return condition()

        until(check)
        return bytes(content)


@pytest.fixture
def job(tmp_path):
    """A job that prints whatever is written to the file that is returned, and its supervisor."""
    body, (source, sink) = with_log_writer({"entrypoint": "cat"}), os.pipe()
    command = [sys.executable, "-c", SUPERVISOR, body["entrypoint"], str(source)]
    with (tmp_path / "job-driver-one.log").open("ab") as output:
        options = {"stdin": subprocess.PIPE, "stdout": output, "pass_fds": [source]}
        with subprocess.Popen(command, env=body["runtime_env"]["env_vars"], **options) as supervisor:
            os.close(source)
            with os.fdopen(sink, "wb", buffering=0) as printing:
                yield printing, supervisor
            supervisor.kill()


@pytest.mark.parametrize("seed", range(3))
def test_every_byte_arrives_once_and_little_is_sent_twice(job, tmp_path, seed):
    (printing, supervisor), ray, chance = job, Dashboard(tmp_path), random.Random(seed)
    log, printed, got = DriverLog("one", "node"), b"", b""
    for _ in range(30):
        to_boundary = PART_SIZE - len(printed) % PART_SIZE
        size = chance.choice([1, 30, 300, 5000, 100_000, to_boundary])
        printed += (data := chance.choice([chance.randbytes(size), (b"\\n\n\r\\b" * size)[:size]]))
        printing.write(data)
        if chance.random() < 0.7:
            got += ray.read_until(log, lambda wanted=len(printed): log.offset == wanted)  # noqa: B008
    printing.close()
    got += ray.read_until(log, lambda: log.phase == EXITED)
    assert got == printed
    supervisor.communicate(b"\n")
    assert ray.read_until(log, lambda: log.phase == ENDED) == b""
    assert ray.sent < 1.2 * len(printed)


@pytest.mark.parametrize("rewritten", [b"warn\n", b"warn\n" * 100], ids=["shorter", "longer"])
def test_a_log_goes_on_after_the_job_has_emptied_its_file(job, tmp_path, rewritten):
    (printing, _), ray, log = job, Dashboard(tmp_path), DriverLog("one", "node")
    printing.write(before := b"before\n" * 10)
    got = ray.read_until(log, lambda: log.offset == len(before))
    (tmp_path / "job-driver-one.log").write_bytes(rewritten)
    printing.write(b"after\n")
    printing.close()
    got += ray.read_until(log, lambda: log.phase == EXITED)
    assert got == before + TRUNCATED + rewritten + b"after\n"


def test_polling_a_quiet_log_costs_the_same_however_long_it_is(job, tmp_path):
    ray, log = Dashboard(tmp_path), DriverLog("one", "node")
    job[0].write(random.Random(0).randbytes(60_000))
    ray.read_until(log, lambda: log.offset == 60_000)
    before = ray.sent
    assert asyncio.run(log.read(ray)) == b""
    assert ray.sent - before < 1000


def test_a_steady_trickle_costs_one_request_for_each_read(tmp_path):
    ray, log = Dashboard(tmp_path), DriverLog("one", "node")
    (part := tmp_path / "raygate/job-driver-one.log.0").parent.mkdir()
    for reads in range(1, 6):
        part.write_bytes(b"".join(records(line, 2 * line, 0, b"x\n") for line in range(20 * reads)))
        assert (asyncio.run(log.read(ray)), ray.requests) == (b"x\n" * 20, reads)


@pytest.mark.parametrize(
    "forged",
    [b"junk\n", b"1 4 0 junk\n", records(1, 9, 0, b"gap"), records(1, 4, 0, bytes(50 * PART_SIZE)), b"1 4 2 x"],
    ids=["no record", "damaged", "after a gap", "too large", "unfinished"],
)
def test_nothing_is_taken_from_a_record_that_the_writer_did_not_make(tmp_path, forged):
    (tmp_path / "raygate").mkdir()
    (tmp_path / "raygate" / "job-driver-one.log.0").write_bytes(records(0, 0, 0, b"good") + forged)
    log = DriverLog("one", "node")
    assert [asyncio.run(log.read(Dashboard(tmp_path))) for _ in range(2)] == [b"good", b""]
    assert (log.offset, log.phase) == (4, 0)
