"""A Ray Train run that goes on from its last checkpoint after a preemption, a retry or `rerun --resume`.

pip install 'ray[train]'
raygate run --working-dir examples/resuming -- fit:main

Train resumes by itself when it finds a run of the same name under its storage path. TorchTrainer and the other
trainers do just the same; this one needs no framework.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
from ray import train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


def main(epochs=30, pause=1.0):
    run = train.RunConfig(
        name="fit",
        storage_path=os.environ["RAYGATE_STORAGE"],
        checkpoint_config=train.CheckpointConfig(num_to_keep=2),
    )
    trainer = DataParallelTrainer(train_loop, train_loop_config={"epochs": epochs, "pause": pause}, run_config=run)
    return trainer.fit().metrics


def train_loop(config):
    first, weights = 0, np.zeros(4)
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = np.load(Path(folder, "state.npz"))
            first, weights = int(saved["epoch"]) + 1, saved["weights"]
    print(f"starting at epoch {first}")

    points = np.linspace(-1, 1, 200)
    inputs, targets = np.vander(points, 4), np.sin(3 * points)
    for epoch in range(first, config["epochs"]):
        errors = inputs @ weights - targets
        weights = weights - 0.5 * inputs.T @ errors / len(errors)
        time.sleep(config["pause"])  # In place of real work.
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "state.npz"), epoch=epoch, weights=weights)
            metrics = {"epoch": epoch, "loss": float(np.mean(errors**2))}
            train.report(metrics, checkpoint=train.Checkpoint.from_directory(folder))
        print(f"finished epoch {epoch}")
