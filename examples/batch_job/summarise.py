"""A batch job: make a month of a web server's request logs, and summarise them with one Ray task for each day.

raygate run --working-dir examples/batch_job -- python summarise.py
"""

import csv
import io
import random
import statistics
from collections import Counter, defaultdict

import ray

DAYS = 30
REQUESTS_A_DAY = 10_000
# For each route: its share of the requests, its typical milliseconds, and how often it fails.
ROUTES = {"/search": (50, 80, 0.002), "/item": (35, 25, 0.001), "/cart": (10, 40, 0.005), "/checkout": (5, 300, 0.03)}


@ray.remote
def make_log(day):
    """One day's requests as CSV. It stays in Ray's object store, and the driver never reads it."""
    chance = random.Random(day)
    log = io.StringIO()
    rows = csv.writer(log)
    for route in chance.choices(list(ROUTES), [share for share, _, _ in ROUTES.values()], k=REQUESTS_A_DAY):
        _, typical, failure_rate = ROUTES[route]
        status = 500 if chance.random() < failure_rate else 200
        rows.writerow([route, status, round(typical * chance.lognormvariate(0, 0.5))])
    return log.getvalue()


@ray.remote
def read_log(log):
    times, errors = defaultdict(list), Counter()
    for route, status, milliseconds in csv.reader(io.StringIO(log)):
        times[route].append(int(milliseconds))
        errors[route] += int(status) >= 500
    return times, errors


def main():
    ray.init(logging_level="warning")
    pending = [read_log.remote(make_log.remote(day)) for day in range(DAYS)]
    times, errors = defaultdict(list), Counter()
    for done in range(1, DAYS + 1):
        [finished], pending = ray.wait(pending)
        day_times, day_errors = ray.get(finished)
        errors.update(day_errors)
        for route, milliseconds in day_times.items():
            times[route] += milliseconds
        if done % 10 == 0:
            print(f"read {done} of {DAYS} days", flush=True)

    print(f"\n{'route':<10}{'requests':>10}{'errors':>8}{'median ms':>11}{'p99 ms':>8}")
    for route in ROUTES:
        percentiles = statistics.quantiles(times[route], n=100)
        print(f"{route:<10}{len(times[route]):>10}{errors[route]:>8}{percentiles[49]:>11.0f}{percentiles[98]:>8.0f}")
    print(f"\nsummarised {sum(map(len, times.values()))} requests")


if __name__ == "__main__":
    main()
