"""Expected starts are what the scheduler then does."""

import random

import pytest

from raygate.scheduler.estimates import Expected, expected_length, expected_starts
from tests.scheduler.test_properties import random_queues
from tests.scheduler.world import World, queue


@pytest.mark.parametrize(
    ("past", "limit", "so_far", "expected"),
    [
        ([], None, 0, None),
        ([], 60, 0, (60, "time_limits")),
        ([10, 20, 90], 60, 0, (20, "past_runs")),
        ([10, 20, 90], None, 30, (90, "past_runs")),
        ([10, 20, 90], 60, 30, (60, "time_limits")),
        ([10, 20], None, 30, None),
    ],
)
def test_how_long_a_job_is_expected_to_take(past, limit, so_far, expected):
    assert expected_length(past, limit, so_far) == expected


def test_nothing_is_said_of_a_job_behind_one_of_unknown_length():
    world = World(q=queue(1), other=queue(1))
    running, (second, third, _) = world.start("q"), (world.submit("q") for _ in range(3))
    elsewhere, after_it = world.start("other"), world.submit("other")
    lengths = {running: (100, "time_limits"), second: (10, "past_runs"), elsewhere: (500, "time_limits")}
    starts = expected_starts(world.snapshot(), {job: Expected(*each) for job, each in lengths.items()}, 1)
    rounded = {job: (round(at), basis) for job, (at, basis) in starts.items()}
    assert rounded == {second: (100, "time_limits"), third: (110, "past_runs"), after_it: (500, "time_limits")}


@pytest.mark.parametrize("seed", range(20))
def test_with_true_lengths_and_no_arrivals_every_estimate_is_right(seed):
    rng = random.Random(seed)
    queues = {
        name: each.model_copy(update={"preemption": queue(1).preemption}) for name, each in random_queues(rng).items()
    }
    world = World(**queues, always=queue(2))
    for name in [*rng.choices(list(queues), k=30), *["always"] * 5]:
        world.submit(name, rng.choice([1, 2]), user=rng.choice("xyz"), time_limit=rng.uniform(20, 900))
    world.settle()
    lengths = {job: Expected(details.time_limit, "time_limits") for job, details in world.jobs.items()}
    expected, real = expected_starts(world.snapshot(), lengths, world.now), {}
    while world.running:
        world.end_next(lambda job: lengths[job].seconds)
        real |= dict.fromkeys(world.settle(), world.now)
    assert real
    assert {job: start.seconds for job, start in expected.items()} == pytest.approx(real, abs=0.5)
