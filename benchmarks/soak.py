"""`make soak`: real jobs through one long-lived stock cluster, with stops, retries, gateway kills and broken links.

It fails if a log is short, or if the gateway or Ray's dashboard has grown. The gateway is killed only in the first
two fifths, so that one process lives long enough to show a leak.
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from tests.support.gateway import GatewayProcess, log_of
from tests.support.ray_head import RayHead
from tests.support.relay import Relay
from tests.support.waiting import PATIENCE, until

_AT_ONCE = 4
_KILLS = 20
_MOST_GROWTH = {"MiB": 1.05, "sockets": 1.5, "threads": 1.25}


def run_one(client, number, folder):
    """Its kind, and what is wrong with it."""
    chance = random.Random(number)
    kind = chance.choices(["plain", "long", "retried", "stopped"], [16, 1, 1, 2])[0]
    lines = 300_000 if kind == "long" else chance.randint(1, 50)
    expected = "".join(f"{line}\n" for line in range(1, lines + 1)) + "last\n"
    # It fails in its first run, which is not its first attempt if a broken link has ended that one before it ran.
    ending = {"retried": f"; ! mkdir {folder}/ran-{number} 2>/dev/null", "stopped": "; sleep 600"}.get(kind, "")
    job = client.submit(f"seq {lines}; sleep 0.2; echo last{ending}", retries=int(kind == "retried"))
    if kind == "stopped":
        until(lambda: log_of(job).endswith("last\n"), job.info)
        job.stop()
    elif number % 3 == 0:
        log_of(job, follow=True)
    ended, attempts = job.wait(), job.attempts()
    wanted = ("stopped" if kind == "stopped" else "succeeded", 2 if kind == "retried" else 1)
    if (ended.state, sum(attempt.dispatched_at is not None for attempt in attempts)) != wanted:
        return kind, f"{job.id} ({kind}) is {ended.state} after these attempts: {attempts}"
    logs = {log_of(job, attempt=attempt.number) for attempt in attempts if attempt.dispatched_at}
    return kind, None if logs == {expected} else f"{job.id} has a log that is not whole"


def measure(processes):
    totals = Counter()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            totals["MiB"] += process.memory_info().rss / 2**20
            totals["sockets"] += len(process.net_connections("all"))
            totals["threads"] += process.num_threads()
    return totals


def dashboard_of(head):
    """Its main process, its modules and its agent."""
    return [child for child in psutil.Process(head.pid).children(True) if "dashboard" in _title(child).lower()]


def _title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()[:3])
    return ""


def soak(folder, count):
    with RayHead(folder) as head, contextlib.closing(Relay(head.port)) as link:
        backend = head.backend(url=link.in_place_of_server(head.url))
        config = {"backends": {"ray": backend}, "queues": {"default": {"quota": {"default": {"cpu": _AT_ONCE}}}}}
        with (
            contextlib.closing(GatewayProcess(folder / "gateway", config)) as gateway,
            ThreadPoolExecutor(_AT_ONCE) as users,
        ):
            client = gateway.start().client(timeout=PATIENCE)
            client.me()
            runs = [users.submit(run_one, client, number, folder) for number in range(count)]
            samples, faults, chance = [], Counter(), random.Random(0)
            while (done := sum(run.done() for run in runs) / count) < 1:
                time.sleep(chance.uniform(1, 3))
                watched = {"gateway": [psutil.Process(gateway.process.pid)], "dashboard": dashboard_of(head)}
                samples.append((done, {name: measure(processes) for name, processes in watched.items()}))
                if faults["kills"] < min(_KILLS, _KILLS * done / 0.4):
                    faults["kills"] += 1
                    gateway.kill()
                    gateway.start()
                elif chance.random() < 0.2:
                    faults["broken links"] += 1
                    with link.cut():
                        time.sleep(chance.choice([0, 0, 0, 1]))
            faults["jobs left in Ray's list"] = len(head.http.get("/api/jobs/").json())
            problems = [problem for run in runs if (problem := run.result()[1])]
            problems += ["the gateway logged a traceback"] * ("Traceback" in gateway.log)
            print(dict(Counter(run.result()[0] for run in runs) + faults))
    return problems + list(growth(samples))


def growth(samples):
    for name in ("gateway", "dashboard"):
        for unit, most in _MOST_GROWTH.items():
            tenths = [
                median([seen[name][unit] for done, seen in samples if int(done * 10) == tenth] or [0])
                for tenth in range(10)
            ]
            print(f"{name} {unit}, the median of each tenth:", *(f"{value:.0f}" for value in tenths))
            if tenths[9] > most * tenths[5]:
                yield f"the {name} grew from {tenths[5]:.0f} to {tenths[9]:.0f} {unit}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        found = soak(Path(scratch), parser.parse_args().jobs)
    print(*found, f"{len(found)} problems in {time.monotonic() - began:.0f} s", sep="\n")
    sys.exit(bool(found))
