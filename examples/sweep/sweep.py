"""A parameter sweep through the SDK: one job for each setting, all queued at once, and their results collected.

raygate up
python examples/sweep/sweep.py
"""

import itertools
from pathlib import Path

from raygate import Client
from raygate.sdk.errors import JobFailed

SETTINGS = [{"rate": rate, "momentum": momentum} for rate, momentum in itertools.product([0.01, 0.3], [0.0, 0.9])]


def main():
    losses = {}
    with Client() as client:
        # The folder is uploaded once, and the queue starts as many jobs at a time as its quota allows.
        jobs = [client.submit("train:fit", working_dir=Path(__file__).parent, arguments=each) for each in SETTINGS]
        for setting, job in zip(SETTINGS, jobs, strict=True):
            name = "rate={rate} momentum={momentum}".format(**setting)
            try:
                losses[name] = job.result()["loss"]
                print(f"{name:<26}loss {losses[name]:.4f}")
            except JobFailed as failure:
                print(f"{name:<26}{failure}")
    print("best:", min(losses, key=losses.get, default="none; every job failed"))


if __name__ == "__main__":
    main()
