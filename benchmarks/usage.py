"""A report of usage over a large ledger."""

import contextlib
import random
import time
from functools import partial

from benchmarks.figures import Figure
from benchmarks.meters import medians, timed
from tests.support.gateway import GatewayProcess
from tests.support.usage import add_to_ledger
from tests.support.waiting import until

_DAYS = 365
_USERS = 200
_PROJECTS = 20
_TEAMS = 50
_BATCH = 20_000


def usage(folder, quick):
    """A year's attempts of 200 users. The gateway sums them up as it does those of an upgraded database."""
    count, chance, now = _BATCH if quick else 1_000_000, random.Random(1), time.time()
    config = {"flavors": {"default": {"backend": "local", "price": {"cpu": 0.03, "gpu": 2.5}}}}
    with contextlib.closing(GatewayProcess(folder, config)) as gateway:
        gateway.start().stop()
        for first in range(0, count, _BATCH):
            ends = (now - (1 - number / count) * _DAYS * 86400 for number in range(first, first + _BATCH))
            add_to_ledger(gateway, *(_attempt(chance, end) for end in ends))
        began, client = time.perf_counter(), gateway.start().client(timeout=900)
        report = partial(client.usage, since=f"{_DAYS + 1}d", all_projects=True)
        until(lambda: report().total.attempts == count)
        summing = time.perf_counter() - began
        groupings = ("user", "project", "queue", "flavor", "team")
        slowest = max(medians(5, *(partial(timed, partial(report, by=by)) for by in groupings)))
    yield Figure(f"A year's usage over {count:,} attempts, by the slowest grouping", slowest, "s", under=1)
    yield Figure(f"Summing up {count:,} attempts once, after an upgrade", summing, "s")


def _attempt(chance, end):
    user, admitted = chance.randrange(_USERS), end - chance.uniform(1, 7200)
    return {
        "project": f"project-{user % _PROJECTS}",
        "user": f"user-{user}",
        "queue": f"queue-{chance.randrange(4)}",
        "charge": {"cpu": chance.choice([1, 4, 16]), "gpu": chance.choice([0, 1, 8]), "memory": 2**33},
        "metadata": {"team": f"team-{chance.randrange(_TEAMS)}"},
        "queued_at": admitted - chance.uniform(0, 600),
        "admitted_at": admitted,
        "ended_at": end,
    }
