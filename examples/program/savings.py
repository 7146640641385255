"""A program with a schema and an output file: simulate savings under random returns, with Ray tasks.

raygate program push savings --working-dir examples/program --schema examples/program/schema.json -- savings:simulate
raygate program run savings --args '{"monthly": 500, "years": 20, "output": "savings.csv"}'
raygate file get savings.csv
"""

import csv
import random
import statistics
import tempfile

import ray

from raygate_job import put_file, report_progress

BATCHES = 8


@ray.remote
def futures(seed, count, monthly, years, mean_return, volatility):
    """For each of `count` futures, the balance at the end of each year."""
    chance, paths = random.Random(seed), []
    for _ in range(count):
        balance, path = 0.0, []
        for _ in range(years):
            balance = max(0.0, balance * (1 + chance.gauss(mean_return, volatility))) + 12 * monthly
            path.append(balance)
        paths.append(path)
    return paths


def simulate(monthly, years, output, mean_return=0.05, volatility=0.15, runs=4000):
    ray.init(logging_level="warning")
    batches = [
        futures.remote(seed, runs // BATCHES, monthly, years, mean_return, volatility) for seed in range(BATCHES)
    ]
    paths = []
    for done, batch in enumerate(batches, start=1):
        paths += ray.get(batch)
        report_progress(done / BATCHES, f"{len(paths)} futures")
    deciles = [statistics.quantiles(balances, n=10) for balances in zip(*paths, strict=True)]
    rows = [[year, round(each[0]), round(each[4]), round(each[8])] for year, each in enumerate(deciles, start=1)]

    # Run by another project, a program may write only the files that its arguments name.
    with tempfile.NamedTemporaryFile("w", newline="") as table:
        csv.writer(table).writerows([["year", "low", "median", "high"], *rows])
        table.flush()
        put_file(output, table.name)
    return {"paid_in": 12 * monthly * years, "median": rows[-1][2]}
