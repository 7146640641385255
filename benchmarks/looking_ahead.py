"""A mixed workload replayed through the scheduler: how good its estimates are, and what backfill gains."""

import random
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from benchmarks.figures import Figure
from raygate.scheduler.estimates import expected_length, expected_starts
from tests.scheduler.world import World, queue

_CPUS = 64
_HOUR = 3600


class Kind(NamedTuple):
    cpus: int
    typical: float
    time_limit: float
    weight: int


_KINDS = {
    "test": Kind(1, 0.1 * _HOUR, 0.25 * _HOUR, 50),
    "evaluation": Kind(4, 0.4 * _HOUR, 1 * _HOUR, 30),
    "training": Kind(8, 3 * _HOUR, 5 * _HOUR, 17),
    "large training": Kind(48, 2 * _HOUR, 4 * _HOUR, 3),
}
_LOAD = 0.7


def estimates(folder, quick):
    count = 150 if quick else 2000
    used, waits, errors = _replay(count, backfill=True)
    plain, plain_waits, _ = _replay(count, backfill=False)
    yield Figure("A mixed workload: quota used while jobs wait", used, "%", plain, "without backfill")
    yield Figure("A mixed workload: mean wait", sum(waits) / count, "s", sum(plain_waits) / count, "without backfill")
    waited = median(wait for wait in waits if wait > 1)
    yield Figure("Median error of a job's first expected start", median(errors), "s", waited, "median wait")


def _arrivals(count):
    """Each job's time, user, kind and true length."""
    rng, now = random.Random(0), 0.0
    weights = [kind.weight for kind in _KINDS.values()]
    work = sum(kind.cpus * kind.typical * kind.weight for kind in _KINDS.values()) / sum(weights)
    for name in rng.choices(list(_KINDS), weights, k=count):
        now += rng.expovariate(_LOAD * _CPUS / work)
        kind = _KINDS[name]
        yield now, f"user-{rng.randrange(8)}", name, min(kind.typical * rng.lognormvariate(0, 0.3), kind.time_limit)


def _replay(count, backfill):
    """The percentage of the quota that was used while any job waited, each wait, and each estimate's error."""
    world, coming = World(q=queue(_CPUS, backfill=backfill)), list(_arrivals(count))[::-1]
    kinds, lengths, past, expected, started = {}, {}, defaultdict(list), {}, {}
    busy = contended = 0.0
    while coming or world.running:
        ends = {job: attempt.admitted_at + lengths[job] for job, attempt in world.running.items()}
        moment = max(world.now, min([*ends.values(), *(arrival[0] for arrival in coming[-1:])]))
        if world.waiting:
            contended += moment - world.now
            busy += (moment - world.now) * sum(attempt.charge["cpu"] for attempt in world.running.values())
        world.now, new = moment, None
        for job in [job for job, end in ends.items() if end <= moment]:
            world.end(job)
            past[kinds[job]].insert(0, lengths[job])
        if coming and coming[-1][0] <= moment:
            _, user, name, length = coming.pop()
            new = world.submit("q", _KINDS[name].cpus, user=user, time_limit=_KINDS[name].time_limit)
            kinds[new], lengths[new] = name, length
        started |= dict.fromkeys(world.settle(), moment)
        if backfill and new in world.waiting and (start := _expected(world, kinds, past).get(new)):
            expected[new] = start.seconds
    waits = [at - world.jobs[job].since for job, at in started.items()]
    return 100 * busy / contended / _CPUS, waits, [abs(started[job] - at) for job, at in expected.items()]


def _expected(world, kinds, past):
    so_far = dict.fromkeys(world.waiting, 0) | {job: world.now - a.admitted_at for job, a in world.running.items()}
    lengths = {job: expected_length(past[kinds[job]], world.jobs[job].time_limit, age) for job, age in so_far.items()}
    return expected_starts(world.snapshot(), lengths, world.now)
