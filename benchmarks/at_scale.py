"""The rows that need more jobs or clusters than one machine can run. Their clusters are the stand-in's."""

import contextlib
import itertools
import json
import sqlite3
import time
from functools import partial
from statistics import median

from benchmarks.figures import Figure
from benchmarks.meters import Watch, medians, timed
from raygate.server.wiring import DATABASE_FILE
from tests.support.gateway import GatewayProcess
from tests.support.stand_in import StandIn, roomy
from tests.support.waiting import until

_FEW = 1000
_USERS = 10
_JOBS_PER_CLUSTER = 10
_SETTLED = 35  # Seconds after which the gateway looks at a running job no less often than it ever will.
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
        gateways = [stack.enter_context(_gateway(folder / str(n), stand_in)) for n in (many, _FEW)]
        for gateway, count in zip(gateways, (many, _FEW), strict=True):
            job = _submit(gateway.http(), "true")
            until(lambda: _count(gateway, "succeeded"))  # noqa: B023
            failed = "CASE WHEN n % 7 = 0 THEN 'failed' ELSE state END"
            _copy(gateway, job, count - 1, state=failed, user=f"'user-' || (n % {_USERS})", queue=_either("other"))
        clients = [gateway.http() for gateway in gateways]

        def times(query):
            gets = (partial(_milliseconds, client, f"/v1/jobs?{query}") for client in clients)
            return medians(5 if quick else 31, *gets)

        worst = max(map(times, _FILTERS), key=lambda pair: pair[0] / pair[1])
        yield _scaling(f"A filtered page of jobs, {many:,} stored", *worst, times_at_most=2)
        yield _scaling(f"A text search that finds nothing, {many:,} stored", *times("search=absent"))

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
            until(lambda: _query(gateway, "SELECT count(*) FROM attempts")[0][0] > turns)
            attempts = _query(gateway, "SELECT admitted_at, ended_at FROM attempts ORDER BY id")
        return 1000 * median(admitted - freed for (_, freed), (admitted, _) in itertools.pairwise(attempts))

    yield _scaling(f"An admission, {many:,} waiting", milliseconds(many), milliseconds(_FEW), times_at_most=2)


def rest(folder, quick):
    waiting = 10_000
    with StandIn() as stand_in, _backlog(folder, stand_in, waiting) as gateway:
        with Watch(gateway.process.pid) as watch:
            time.sleep(3 if quick else 15)
        assert _count(gateway, "queued") == waiting
    yield Figure(f"At rest with {waiting:,} waiting: memory", watch.peak_mib, "MiB", under=300)
    yield Figure(f"At rest with {waiting:,} waiting: CPU", watch.percent_of_core, "% of a core", under=5)


def fleet(folder, quick):
    clusters, settling, window = (10, 2, 3) if quick else (200, _SETTLED, 20)
    projects = [f"team-{number}" for number in range(clusters)]
    running = clusters * _JOBS_PER_CLUSTER
    with StandIn() as stand_in, _gateway(folder, stand_in, {"projects": dict.fromkeys(projects)}) as gateway:
        http = gateway.hold_queues().http()
        # These are on top of the others, so that the load stays whole while they end.
        ending = [_submit(http, f"lines {settling} 1; hold", project) for project in projects[::2]]
        for project in projects * _JOBS_PER_CLUSTER:
            _submit(http, "lines 100000 1", project)
        gateway.client().set_queue_mode("default", "open")
        until(lambda: _count(gateway, "running") == running + len(ending), patience=600)
        time.sleep(settling)
        with Watch(gateway.process.pid) as watch:
            for job in ending:
                stand_in.release(job)
                time.sleep(window / len(ending))
        until(lambda: _count(gateway, "succeeded") == len(ending))
        assert (_count(gateway, "running"), len(stand_in.clusters())) == (running, clusters)
        assert _query(gateway, "SELECT min(size) FROM logs")[0][0], "a log is not flowing"
        noticed = dict(_query(gateway, "SELECT id, ended_at FROM jobs WHERE ended_at IS NOT NULL"))
        delays = [noticed[end["job"]] - end["at"] for end in stand_in.ledger("end")]
    measure = f"{running:,} running on {clusters} clusters"
    yield Figure(f"{measure}: CPU", watch.percent_of_core, "% of a core", under=100)
    yield Figure(f"{measure}: memory", watch.peak_mib, "MiB", under=1024)
    yield Figure(f"{measure}: the slowest of {len(delays)} endings to be noticed", max(delays), "s", under=2)


def _scaling(measure, with_many, with_few, **target):
    return Figure(measure, with_many, "ms", with_few, f"with {_FEW:,}", **target)


@contextlib.contextmanager
def _gateway(folder, stand_in, config=None, **backend):
    with contextlib.closing(GatewayProcess(folder, roomy(config, **backend), prepare=stand_in.prepare)) as gateway:
        yield gateway.start()


@contextlib.contextmanager
def _backlog(folder, stand_in, waiting):
    """One job holds the whole quota until it is released, and the jobs of `_USERS` users wait behind it."""
    with _gateway(folder, stand_in, cpu=1) as gateway:
        _submit(gateway.http(), "hold")
        until(lambda: _count(gateway, "running"))
        for user in range(_USERS):
            first = _submit(gateway.http(gateway.token_for(f"user-{user}")), "true")
            _copy(gateway, first, waiting // _USERS - 1)
        yield gateway


def _submit(http, command, project="default"):
    answer = http.post("/v1/jobs", json={"command": command}, headers={"X-Raygate-Project": project})
    return answer.raise_for_status().json()["id"]


def _milliseconds(http, path):
    return 1000 * timed(lambda: http.get(path).raise_for_status())


def _either(queue):
    return f"CASE WHEN n % 2 = 0 THEN '{queue}' ELSE queue END"


def _copy(gateway, job, count, **changed):
    """Copy a job's row, since submitting so many would take minutes. `changed` has SQL, in which n is the copy's."""
    columns = [name for (name,) in _query(gateway, "SELECT name FROM pragma_table_info('jobs') WHERE name != 'seq'")]
    values = ({name: name for name in columns} | {"id": "id || '-' || n"} | changed).values()
    _query(
        gateway,
        f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < ?) "
        f"INSERT INTO jobs ({', '.join(columns)}) SELECT {', '.join(values)} FROM jobs, copies WHERE id = ?",
        count,
        job,
    )


def _count(gateway, state):
    return _query(gateway, "SELECT count(*) FROM jobs WHERE state = ?", state)[0][0]


def _query(gateway, sql, *values):
    """Past the gateway, so that looking costs it nothing."""
    with contextlib.closing(sqlite3.connect(gateway.data_dir / DATABASE_FILE, timeout=60, isolation_level=None)) as db:
        return db.execute(sql, values).fetchall()
