"""What a project notices of a careless one beside it. The clusters are the stand-in's."""

import asyncio
import contextlib
import json
import multiprocessing
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import aiohttp
import httpx2
import psutil

from benchmarks.figures import Figure
from benchmarks.meters import timed
from benchmarks.storage import copy_jobs
from tests.support.gateway import GatewayProcess, reaches
from tests.support.hostile import SLOW_SCHEMA, crowded_zip, swelling_zip
from tests.support.stand_in import StandIn, roomy

_STATUS_EVERY = 0.025
_RUNNING = 8
_CONFIG = {
    "queues": {
        "default": {"quota": {"default": {"cpu": _RUNNING}}},
        "held": {"quota": {"default": {"cpu": _RUNNING}}},
        "quiet": {"quota": {"default": {"cpu": 1}}},
    },
    "projects": {"default": {"queues": ["held", "default"]}, "quiet": {"queues": ["quiet"]}},
}


class _Load(NamedTuple):
    """So many clients, each of which sends its request again as soon as it is answered."""

    name: str
    clients: int
    method: str
    path: str
    body: bytes | dict | None = None
    answer: int = 200


def neighbours(folder, quick):
    seconds, scale = (0.5, 10) if quick else (4, 1)
    with (
        StandIn() as stand_in,
        contextlib.closing(GatewayProcess(folder, roomy(_CONFIG), prepare=stand_in.prepare)) as gateway,
        ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process,
    ):
        careless = gateway.start().client()
        careless.set_queue_mode("held", "held")
        quiet = _Quiet(gateway, process)
        with _Memory(gateway.process.pid) as memory:
            yield quiet.beside("nothing", lambda: time.sleep(seconds / 2))
            for load in _loads(gateway, scale):
                yield quiet.beside(load.name, lambda load=load: asyncio.run(_apply(gateway, load, seconds)))
            size = 100_000 // scale
            yield quiet.beside(f"an array of {size:,} rows", lambda: _run_array(careless, size, seconds))
    yield Figure(f"Beside these, the slowest of {len(quiet.jobs)} jobs from submit to end", max(quiet.jobs), "s")
    yield Figure("Under these, the gateway's peak memory", memory.alone_mib, "MiB", under=500)
    yield Figure("Under these, the peak with its processes for archives and schemas", memory.total_mib, "MiB")


def _loads(gateway, scale):
    """Each load, once what it needs is stored."""
    client = gateway.client()
    client.push_program("slow", "true", arguments_schema=SLOW_SCHEMA)
    arguments = {"arguments": {"items": [9999] * 150_000}}
    yield _Load("6 runs with a slow schema", 6, "POST", "/v1/programs/slow/runs", arguments, 413)
    swollen = 900 if scale == 1 else 300
    yield _Load(f"a zip that swells to {swollen} MiB", 1, "PUT", "/v1/packages/a.zip", swelling_zip(swollen), 413)
    yield _Load("a zip of 900,000 files", 1, "PUT", "/v1/packages/a.zip", crowded_zip(), 413)

    kinds = 2000 // scale
    http = gateway.http()
    for kind in range(kinds):
        http.post("/v1/jobs", json={"command": "true", "memory": 2**20 + kind}).raise_for_status()
    yield _Load(f"8 forecasts, {kinds:,} kinds waiting", 8, "POST", "/v1/forecasts", {"command": "true"})
    yield _Load("8 lists of 1,000", 8, "GET", "/v1/jobs?limit=1000")

    ended = http.post("/v1/jobs", json={"command": "true", "queue": "default"}).raise_for_status().json()["id"]
    client.job(ended).wait()
    stored = 100_000 // scale
    copy_jobs(gateway, stored, f"id = '{ended}'")
    yield _Load(f"50 searches, {stored:,} stored", 50, "GET", "/v1/jobs?search=absent")

    large = {"command": "true", "arguments": {f"key-{number}": number for number in range(47_000)}}
    yield _Load("8 submits of 900 kB", 8, "POST", "/v1/jobs", large, 201)

    # More than a submit takes, but stored data may hold it.
    large = "json_set(submitted, '$.metadata', json_object('notes', hex(zeroblob(500000))))"
    copy_jobs(gateway, 150 // scale, f"id = '{ended}'", id="'large-' || n", submitted=large)
    yield _Load("3 lists of jobs with 1 MB of metadata", 3, "GET", "/v1/jobs?limit=1000")
    yield _Load("3 of Ray's lists of all these jobs", 3, "GET", "/api/jobs/")


async def _apply(gateway, load, seconds):
    body = json.dumps(load.body).encode() if isinstance(load.body, dict) else load.body
    headers = {"Authorization": f"Bearer {gateway.token}", "Content-Type": "application/json"}
    answers = Counter()

    async def client():
        while True:
            async with http.request(load.method, load.path, data=body) as response:
                answers[response.status] += 1
                async for _ in response.content.iter_any():
                    pass

    async with aiohttp.ClientSession(gateway.url, headers=headers) as http:
        clients = [asyncio.create_task(client()) for _ in range(load.clients)]
        failed, _ = await asyncio.wait(clients, timeout=seconds)
        for task in clients:
            task.cancel()
        await asyncio.wait(clients)
    assert not failed, [task.exception() for task in failed]
    assert answers.keys() <= {load.answer}, answers


def _run_array(client, size, seconds):
    array = client.submit("true", queue="default", each=[{"seed": number} for number in range(size)])
    reaches(array, "running")
    time.sleep(seconds)
    array.stop()
    array.wait()


class _Quiet:
    """The second project. It asks for the status of a job, and runs one job after another."""

    def __init__(self, gateway, process):
        """It asks from a `process` of its own, where making the load does not delay it."""
        token = gateway.token_for("ada", "quiet")
        self._client, self._process, self._done = gateway.client(token), process, gateway.folder / "done"
        job = self._client.submit("true")
        job.wait()
        self._ask = partial(_ask, f"{gateway.url}/v1/jobs/{job.id}", token, self._done)
        self._done.touch()
        process.submit(self._ask).result()
        self.jobs = []

    def beside(self, name, load):
        self._done.unlink()
        with ThreadPoolExecutor() as threads:
            asking, running = self._process.submit(self._ask), threads.submit(self._run)
            try:
                load()
            finally:
                self._done.touch()
        running.result()
        slow = 1000 * statistics.quantiles(asking.result(), n=20, method="inclusive")[-1]
        return Figure(f"Another project's status beside {name}: 95th percentile", slow, "ms", under=100)

    def _run(self):
        def run():
            assert self._client.submit("echo hello").wait(timeout=60).state == "succeeded"

        while not self._done.exists():
            self.jobs.append(timed(run))
            time.sleep(0.2)


def _ask(url, token, done):
    """Each status is timed from when it was due, so that a stall counts for every one that it has delayed."""
    with httpx2.Client(headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False) as http:
        due, delays = time.perf_counter(), []
        while not done.exists() or len(delays) < 2:
            time.sleep(max(0, due - time.perf_counter()))
            http.get(url).raise_for_status()
            delays.append(time.perf_counter() - due)
            due += _STATUS_EVERY
    return delays


class _Memory:
    """The peak of the server's resident memory, alone and summed with that of its children."""

    def __init__(self, pid):
        self._server = psutil.Process(pid)
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)
        self.alone_mib = self.total_mib = 0

    def __enter__(self):
        self._sampler.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._sampler.join()

    def _sample(self):
        while not self._done.wait(0.05):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes = [each.memory_info().rss / 2**20 for each in (self._server, *self._server.children())]
                self.alone_mib, self.total_mib = max(self.alone_mib, sizes[0]), max(self.total_mib, sum(sizes))
