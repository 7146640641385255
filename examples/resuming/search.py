"""A Ray Tune search that goes on from its trials' checkpoints after a preemption or `rerun --resume`.

pip install 'ray[tune]'
raygate run --working-dir examples/resuming --stop-signal SIGINT -- search:main

Tune saves the state of a search when it gets SIGINT. SIGTERM would end it at once, and it would go back to the state
that it last saved by itself, which may know of no checkpoint.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
from ray import tune


def main(epochs=30, pause=1.0, rates=(0.1, 0.5)):
    storage = os.environ["RAYGATE_STORAGE"]
    if tune.Tuner.can_restore(f"{storage}/search"):
        tuner = tune.Tuner.restore(f"{storage}/search", trial, resume_errored=True)
    else:
        space = {"rate": tune.grid_search(list(rates)), "epochs": epochs, "pause": pause}
        tuner = tune.Tuner(trial, param_space=space, run_config=tune.RunConfig(name="search", storage_path=storage))
    best = tuner.fit().get_best_result("loss", "min")
    return {"rate": best.config["rate"], "epoch": best.metrics["epoch"], "loss": best.metrics["loss"]}


def trial(config):
    first, weights = 0, np.zeros(4)
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = np.load(Path(folder, "state.npz"))
            first, weights = int(saved["epoch"]) + 1, saved["weights"]
    print(f"rate {config['rate']}: starting at epoch {first}")

    points = np.linspace(-1, 1, 200)
    inputs, targets = np.vander(points, 4), np.sin(3 * points)
    for epoch in range(first, config["epochs"]):
        errors = inputs @ weights - targets
        weights = weights - config["rate"] * inputs.T @ errors / len(errors)
        time.sleep(config["pause"])  # In place of real work.
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "state.npz"), epoch=epoch, weights=weights)
            metrics = {"epoch": epoch, "loss": float(np.mean(errors**2))}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
        print(f"rate {config['rate']}: finished epoch {epoch}")
