"""The tutorial's work: measure some points, fit lines to them, and keep the best."""

import json
import random
from pathlib import Path

import raygate_job


def measure(count=200):
    """In place of a real source of data: noisy points on the line y = 3x."""
    chance = random.Random(0)
    return [(x, 3 * x + chance.gauss(0, 0.1)) for x in (chance.uniform(-1, 1) for _ in range(count))]


def fit(rate, epochs=20):
    points, slope = raygate_job.inputs()["measure"], 0.0
    for _ in range(epochs):
        slope -= rate * sum(2 * (slope * x - y) * x for x, y in points) / len(points)
    loss = sum((slope * x - y) ** 2 for x, y in points) / len(points)
    if loss > 100:
        raise ValueError(f"the fit diverged at rate {rate}")
    print(f"fitted {len(points)} points")
    return {"slope": round(slope, 2), "loss": round(loss, 2)}


def publish():
    best = min(raygate_job.inputs()["train"], key=lambda fitted: fitted["loss"])
    Path("model.json").write_text(json.dumps(best))
    raygate_job.put_file("models/latest.json", "model.json")
    return best
