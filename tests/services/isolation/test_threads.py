"""Projects take turns at a pool of threads, and cannot take all of it."""

import contextvars
import threading

import pytest

from raygate.threads import SharedThreads, working_for
from tests.support.waiting import PATIENCE, until


@pytest.fixture
def pool():
    with SharedThreads("tests", 4, for_requests=3, for_one=2) as pool:
        yield pool


def submit(pool, project, function, *arguments):
    context = contextvars.copy_context()
    context.run(working_for.set, project)
    return context.run(pool.submit, function, *arguments)


def test_a_project_leaves_threads_to_others_and_requests_leave_some_to_the_controllers(pool):
    gate = threading.Event()
    greedy = [submit(pool, "greedy", gate.wait, PATIENCE) for _ in range(5)]
    assert submit(pool, "modest", abs, -1).result(PATIENCE) == 1
    second = [submit(pool, "second", gate.wait, PATIENCE) for _ in range(5)]
    until(lambda: sum(each.running() for each in greedy + second) == 3)
    assert submit(pool, None, abs, -2).result(PATIENCE) == 2
    assert [each.running() for each in greedy[:3] + second[:2]] == [True, True, False, True, False]
    gate.set()
    assert all(each.result(PATIENCE) for each in greedy + second)


def test_waiting_projects_alternate():
    gate, order = threading.Event(), []
    with SharedThreads("tests", 2, for_requests=1, for_one=1) as pool:
        submit(pool, "a", gate.wait, PATIENCE)
        calls = [submit(pool, project, order.append, project) for project in "aaaabbc"]
        gate.set()
        for call in calls:
            call.result(PATIENCE)
    assert "".join(order) == "abcabaa"


def test_work_that_fails_or_is_cancelled_gives_its_thread_back(pool):
    gate, done = threading.Event(), []
    for _ in range(2):
        submit(pool, "a", gate.wait, PATIENCE)
    assert all(submit(pool, "a", done.append, number).cancel() for number in range(5))
    failing = [submit(pool, "a", divmod, 1, 0) for _ in range(5)]
    gate.set()
    assert all(isinstance(each.exception(PATIENCE), ZeroDivisionError) for each in failing)
    assert (submit(pool, "a", abs, -1).result(PATIENCE), done) == (1, [])
