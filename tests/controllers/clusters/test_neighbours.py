"""What Ray itself keeps quiet about, and what one job does to the next on a shared cluster."""

import pytest

from tests.support.gateway import log_of
from tests.support.waiting import until

pytestmark = [pytest.mark.ray, pytest.mark.slow]

LEAVES = (
    "actor = ray.remote(num_cpus=2)(type('Keeper', (), {'ready': lambda _: 1})); "
    "ray.get(actor.options(name='keeper', lifetime='detached').remote().ready.remote())"
)


def python(code):
    return f'python -c "import ray, time; ray.init(); {code}"'


def says(job, words):
    until(lambda: words in job.info().reason, job.info)


def config(**profile):
    return {"backends": {"local": {"type": "local", "cpu": 2}}, "profiles": {"default": profile}}


def test_an_actor_that_was_left_behind_is_named_and_a_profile_can_have_it_ended(start_gateway):
    gateway = start_gateway(config())
    client = gateway.client()
    assert client.submit(python(LEAVES), id="first").wait().state == "succeeded"
    waiting = client.submit(python("print(ray.get(ray.remote(lambda: 'ran').remote()))"))
    words = "the actor 'keeper', which job first left behind, holds 2 cpu"
    says(waiting, f"its tasks wait, while {words}")
    assert words in gateway.run("raygate", "cluster", "ls").stdout

    greedy = client.submit(python("ray.get(ray.remote(num_cpus=64)(lambda: 1).remote())"))
    until(lambda: "'CPU': 64" in log_of(waiting), lambda: log_of(waiting))
    assert all("cluster-wide" in line for line in log_of(waiting).splitlines() if "'CPU': 64" in line)
    greedy.stop()

    gateway.reconfigure(config(end_leftovers=True))
    assert waiting.wait().state == "succeeded"
    until(lambda: not client.clusters()[0].warnings)


def test_a_driver_or_a_worker_that_cannot_start_is_told_with_rays_words(start_gateway):
    client = start_gateway(config(shared=False)).client()
    driver = client.submit("true", env={"PYTHONHOME": "/nowhere"}, retries=1)
    task = "ray.remote(runtime_env={'py_executable': '/no/python'})(lambda: 1)"
    worker = client.submit(python(f"ray.get({task}.remote())"))

    ended = driver.wait()
    assert (ended.state, ended.cause, ended.attempts) == ("failed", "setup", 1)
    assert ended.reason.startswith("Ray cannot start the command's process: Fatal Python error")
    says(worker, "a worker on its cluster could not start: bash: line 1: /no/python: No such file")
