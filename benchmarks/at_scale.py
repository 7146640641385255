"""The rows that need more jobs or clusters than one machine can run. Their clusters are the stand-in's."""

import contextlib
import itertools
import json
import time
from functools import partial
from statistics import median

from benchmarks.figures import Figure
from benchmarks.meters import Watch, medians, timed
from benchmarks.storage import copy_jobs, count, query
from tests.support.gateway import GatewayProcess
from tests.support.stand_in import StandIn, roomy
from tests.support.waiting import until

_FEW = 1000
_USERS = 10
_RUNNING_PER_QUEUE = 10
_SHAPES_PER_QUEUE = 25
_JOBS_PER_SHAPE = 20
_FILTERS = (
    "state=failed",
    "user=user-3",
    "queue=other",
    "state=failed&queue=other",
    "user=user-3&state=succeeded",
    "user=user-3&state=running",
    "user=nobody&state=succeeded",
    "all_projects=true&state=running",
)


def page(folder, quick):
    many = 10_000 if quick else 100_000
    with StandIn() as stand_in, contextlib.ExitStack() as stack:
        gateways = [stack.enter_context(gateway_on(stand_in, folder / str(n))) for n in (many, _FEW)]
        for gateway, stored in zip(gateways, (many, _FEW), strict=True):
            submit(gateway.http(), "true")
            until(lambda: count(gateway, "succeeded"))  # noqa: B023
            failed = "CASE WHEN n % 7 = 0 THEN 'failed' ELSE state END"
            copy_jobs(gateway, stored - 1, state=failed, user=f"'user-' || (n % {_USERS})", queue=_either("other"))
        clients = [gateway.http() for gateway in gateways]

        def times(wanted):
            gets = (partial(_milliseconds, client, f"/v1/jobs?{wanted}") for client in clients)
            return medians(5 if quick else 31, *gets)

        worst = max(map(times, _FILTERS), key=lambda pair: pair[0] / pair[1])
        yield _scaling(f"A filtered page of jobs, {many:,} stored", *worst, times_at_most=2)
        yield _scaling(f"A text search that finds nothing, {many:,} stored", *times("search=absent"), times_at_most=2)

        with Watch(gateways[0].process.pid) as watch:
            began, listing = time.perf_counter(), clients[0].get("/api/jobs/")
            seconds = time.perf_counter() - began
        assert len(json.loads(listing.content)) == many
        yield Figure(f"Ray's list route, all {many:,} jobs: time", seconds, "s")
        yield Figure(f"Ray's list route, all {many:,} jobs: added memory", watch.growth_mib, "MiB")


def admission(folder, quick):
    many, turns = (10_000, 10) if quick else (100_000, 60)

    def milliseconds(waiting):
        with StandIn() as stand_in, _backlog(folder / str(waiting), stand_in, waiting) as gateway:
            stand_in.release()
            until(lambda: query(gateway, "SELECT count(*) FROM attempts")[0][0] > turns)
            attempts = query(gateway, "SELECT admitted_at, ended_at FROM attempts ORDER BY id")
        return 1000 * median(admitted - freed for (_, freed), (admitted, _) in itertools.pairwise(attempts))

    measure = f"An admission, {many:,} waiting in {_USERS} lanes, one running"
    yield _scaling(measure, milliseconds(many), milliseconds(_FEW), times_at_most=2)


def shapes(folder, quick):
    many, few, turns = (10, 1, 5) if quick else (200, 2, 21)

    def milliseconds(queues):
        names = [f"team-{number}" for number in range(queues)]
        quota = {"quota": {"default": {"cpu": _RUNNING_PER_QUEUE, "memory": "1Ti"}}}
        config = {"queues": dict.fromkeys(names, quota), "projects": {name: {"queues": [name]} for name in names}}
        with StandIn() as stand_in, gateway_on(stand_in, folder / str(queues), config) as gateway:
            http = gateway.hold_queues().http()
            for name, shape in itertools.product(names, range(_SHAPES_PER_QUEUE)):
                submit(http, "hold", name, memory=f"{100 + shape}Mi")
            copy_jobs(gateway, _JOBS_PER_SHAPE - 1)
            firsts = "seq IN (SELECT min(seq) FROM jobs GROUP BY queue)"
            copy_jobs(gateway, _RUNNING_PER_QUEUE, firsts, id="id || '-more-' || n")
            operator = gateway.client()
            for name in names:
                operator.set_queue_mode(name, "open")
            until(lambda: count(gateway, "running") == queues * _RUNNING_PER_QUEUE, patience=600)
            assert count(gateway, "queued") == queues * _SHAPES_PER_QUEUE * _JOBS_PER_SHAPE
            return 1000 * median(_turn(gateway, stand_in, names[turn % queues]) for turn in range(turns))

    kinds, running = many * _SHAPES_PER_QUEUE, many * _RUNNING_PER_QUEUE
    waiting = kinds * _JOBS_PER_SHAPE
    measure = f"An admission, {waiting:,} waiting in {kinds:,} shapes, {many} queues, {running:,} running"
    yield Figure(measure, milliseconds(many), "ms", milliseconds(few), f"with 1/{many // few} of each", times_at_most=3)


def _turn(gateway, stand_in, queue):
    """End one job of the queue. Returns the seconds from its recorded end to the next one's admission."""
    [(job,)] = query(gateway, "SELECT id FROM jobs WHERE project = :name AND state = 'running' LIMIT 1", name=queue)
    stand_in.release(job)
    gap = (
        "SELECT min(admitted_at) - jobs.ended_at FROM jobs JOIN attempts ON attempts.queue = jobs.queue "
        "WHERE jobs.project = :name AND jobs.id = :job AND admitted_at > jobs.ended_at"
    )
    return until(lambda: query(gateway, gap, name=queue, job=job)[0][0])


def rest(folder, quick):
    waiting = 10_000
    with StandIn() as stand_in, _backlog(folder, stand_in, waiting) as gateway:
        with Watch(gateway.process.pid) as watch:
            time.sleep(3 if quick else 15)
        assert count(gateway, "queued") == waiting
    yield Figure(f"At rest with {waiting:,} waiting: memory", watch.peak_mib, "MiB", under=300)
    yield Figure(f"At rest with {waiting:,} waiting: CPU", watch.percent_of_core, "% of a core", under=5)


def _scaling(measure, with_many, with_few, **target):
    return Figure(measure, with_many, "ms", with_few, f"with {_FEW:,}", **target)


@contextlib.contextmanager
def gateway_on(stand_in, folder, config=None, **backend):
    with contextlib.closing(GatewayProcess(folder, roomy(config, **backend), prepare=stand_in.prepare)) as gateway:
        yield gateway.start()


@contextlib.contextmanager
def _backlog(folder, stand_in, waiting):
    """One job holds the whole quota until it is released, and the jobs of `_USERS` users wait behind it."""
    one_cluster = {"profiles": {"default": {"scope": "project"}}}  # So that no start of a cluster is measured.
    with gateway_on(stand_in, folder, one_cluster, cpu=1) as gateway:
        submit(gateway.http(), "hold")
        until(lambda: count(gateway, "running"))
        for user in range(_USERS):
            submit(gateway.http(gateway.token_for(f"user-{user}")), "true")
        copy_jobs(gateway, waiting // _USERS - 1, "state = 'queued'")
        yield gateway


def submit(http, command, project="default", **options):
    answer = http.post("/v1/jobs", json={"command": command} | options, headers={"X-Raygate-Project": project})
    return answer.raise_for_status().json()["id"]


def _milliseconds(http, path):
    return 1000 * timed(lambda: http.get(path).raise_for_status())


def _either(queue):
    return f"CASE WHEN n % 2 = 0 THEN '{queue}' ELSE queue END"
