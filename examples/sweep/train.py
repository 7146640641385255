"""What each job of the sweep does: fit a curve to noisy points by gradient descent."""

import math
import random

from raygate_job import report_progress

DEGREE = 3


def fit(rate, momentum, epochs=200):
    """Raygate calls this with the job's arguments, and saves what it returns."""
    training, held_out = points(seed=1), points(seed=2)
    weights, velocity = [0.0] * (DEGREE + 1), [0.0] * (DEGREE + 1)
    for epoch in range(epochs):
        errors = [(x, predict(weights, x) - y) for x, y in training]
        for power in range(DEGREE + 1):
            slope = 2 * sum(error * x**power for x, error in errors) / len(errors)
            velocity[power] = momentum * velocity[power] - rate * slope
            weights[power] += velocity[power]
        if epoch % 50 == 0:
            report_progress(epoch / epochs, f"epoch {epoch}")
    loss = sum((predict(weights, x) - y) ** 2 for x, y in held_out) / len(held_out)
    return {"loss": loss, "weights": weights}


def predict(weights, x):
    return sum(weight * x**power for power, weight in enumerate(weights))


def points(seed):
    chance = random.Random(seed)
    return [(x, math.sin(3 * x) + chance.gauss(0, 0.1)) for x in (chance.uniform(-1, 1) for _ in range(200))]
