"""From what Python, Ray and the installers print to a reason."""

import subprocess
import sys

import pytest

from raygate.backends.pod_events import event_lines
from raygate.domain.jobs.explanations import last_error
from raygate.services.jobs.outcomes import gist

GET = 'Traceback (most recent call last):\n  File "/ray/_private/worker.py", line 9, in get\n    raise value\n'
NOISY_EXIT = "import atexit\nclass A:\n    def __del__(self): 1 / 0\na = A()\nraise KeyError('k')"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import json\nint('x')", "ValueError: invalid literal for int() with base 10: 'x' (main.py:2)"),
        ("assert False", "AssertionError (main.py:1)"),
        ("def f(:\n", "SyntaxError: invalid syntax (main.py:1)"),
        ("try: 1 / 0\nexcept Exception: raise OSError('a\\nb')", "OSError: a (main.py:2)"),
        ("def f():\n    class Own(Exception): pass\n    raise Own('x')\nf()", "Own: x (main.py:3)"),
        ("raise MemoryError", "MemoryError (main.py:1); ask for more with --memory"),
        ("raise ValueError('x' * 9000)", f"ValueError: {'x' * 288}... (main.py:1)"),
        (NOISY_EXIT, "KeyError: 'k' (main.py:5)"),
        ("exit('no input')", None),
        ("import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\nprint('on\\n' * 50); exit(1)", None),
    ],
)
def test_the_drivers_own_error(tmp_path, code, words):
    (tmp_path / "main.py").write_text(code)
    run = subprocess.run(
        [sys.executable, "-u", "main.py"], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    expected = words and f"the driver raised {words}"
    assert last_error(run.stdout) == last_error(run.stdout.replace("\n", "\r\n")) == expected


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (
            "RayTaskError(KeyError): ray::outer() (pid=1, ip=10.0.0.1)\n"
            '  File "a.py", line 1, in outer\n'
            "ray.exceptions.RayTaskError(KeyError): \x1b[36mray::inner()\x1b[39m (pid=2, ip=10.0.0.2)\n"
            '  File "/code/b.py", line 2, in inner\n'
            "KeyError: 'k'\n" + "\x1b[36m(other pid=3)\x1b[0m ValueError: later\n" * 50,
            "task inner raised KeyError: 'k' (b.py:2, on node 10.0.0.2)",
        ),
        (
            "ActorDiedError: The actor died because of an error raised in its creation task, ray::Model.__init__() "
            "(pid=1, ip=10.0.0.1, actor_id=ab, repr=<m.Model object at 0x1>)\n"
            '  File "m.py", line 4, in __init__\n'
            "OSError: no weights\n",
            "actor Model.__init__ raised OSError: no weights (m.py:4, on node 10.0.0.1)",
        ),
        (
            "ActorDiedError: The actor died unexpectedly before finishing this task.\n\tclass_name: Model\n\tpid: 7\n"
            "The actor is dead because its worker process has died. Worker exit type: SYSTEM_ERROR\n",
            "actor Model died without an error, most often for running out of memory",
        ),
        ("WorkerCrashedError: The worker died unexpectedly while executing this task.\n", "the worker of a task died"),
    ],
)
def test_an_error_that_ray_passes_on(error, words):
    assert last_error(f"{GET}ray.exceptions.{error}").startswith(words)


@pytest.mark.parametrize(
    ("output", "first"),
    [
        ("error: No solution found\n  cause: Because x was not found\n", "cause: Because x was not found"),
        (
            "error: Failed to fetch\n  cause: error sending request\n  cause: Connection refused",
            "cause: Connection refused",
        ),
        (
            "error: Failed to build `x`\n  cause: The build backend returned an error\n"
            "  ModuleNotFoundError: No module named 'torch'\n",
            "ModuleNotFoundError: No module named 'torch'",
        ),
        (
            "ERROR: Ignored the following yanked versions: 1\nERROR: Could not find a version that satisfies x\n",
            "ERROR: Could not find a version that satisfies x",
        ),
    ],
)
def test_an_installers_cause_comes_first(output, first):
    assert gist(output).splitlines()[0] == first


def test_only_the_events_of_the_clusters_pods_are_kept_in_their_order():
    def event(pod, at, message):
        about = {"involvedObject": {"name": pod}, "metadata": {"creationTimestamp": at}, "lastTimestamp": None}
        return about | {"type": "Warning", "reason": "Evicted", "message": message}

    events = [event("a-12345678-head", "2", "two\nlines"), event("rg-a-12345678", "1", "one"), event("rg-b", "0", "no")]
    assert event_lines(events, "rg-a-12345678") == [
        "1 rg-a-12345678 Warning Evicted: one",
        "2 a-12345678-head Warning Evicted: two lines",
    ]
