"""Priority, preemption and unmet demand on real Ray. Retries and time limits are in test_endings.py."""

import pytest

from tests.support.gateway import log_of, reaches
from tests.support.waiting import until

pytestmark = pytest.mark.slow

ONE_CPU = {"quota": {"default": {"cpu": 1}}}
QUEUES = {
    "ordered": ONE_CPU,
    "preempting": ONE_CPU | {"preemption": {"within_queue": "lower_priority"}},
    "open": {"quota": {"default": {}}},
}
TOO_LARGE = {
    "task": ("ray.get(ray.remote(num_cpus=64)(lambda: 0).remote())", "64 cpu"),
    "actor": ("actor = ray.remote(num_gpus=2, num_cpus=0)(type('A', (), {})).remote(); time.sleep(600)", "2 gpu"),
    "placement group": ("ray.get(ray.util.placement_group([{'CPU': 1}, {'tpu': 4}]).ready())", "4 tpu"),
}


@pytest.fixture(scope="module")
def client(start_for_module, ray_head):
    projects = {"default": {"queues": list(QUEUES)}}
    return start_for_module({"backends": {"ray": ray_head.backend()}, "queues": QUEUES, "projects": projects}).client()


@pytest.fixture(scope="module", autouse=True)
def demanding(client):
    """Started first, so that the gateway finds their demands while the other tests run."""
    jobs = {
        kind: client.submit(["python", "-c", f"import ray, time; {code}"], queue="open")
        for kind, (code, _) in TOO_LARGE.items()
    }
    yield jobs
    for job in jobs.values():
        job.stop()
    for job in jobs.values():
        job.wait()


def test_jobs_run_by_priority_then_arrival(client, tmp_path):
    client.set_queue_mode("ordered", "held")
    priorities = {"early": 0, "late": 0, "urgent": 5}
    jobs = [client.submit(f"echo {name} >>{tmp_path}/order", priority=value) for name, value in priorities.items()]
    assert [job.info().position for job in jobs] == [2, 3, 1]

    client.set_queue_mode("ordered", "open")

    assert {job.wait().state for job in jobs} == {"succeeded"}
    assert (tmp_path / "order").read_text().split() == ["urgent", "early", "late"]


def test_an_evicted_job_is_gone_before_its_quota_moves_and_runs_again_without_a_retry(client, tmp_path):
    note = f">>{tmp_path}/order"
    until_evicted = f"trap 'sleep 1; echo low-saved {note}; exit 1' TERM; echo ready; while :; do sleep 0.1; done"
    low = client.submit(f"echo low {note}; if [ $RAYGATE_ATTEMPT = 1 ]; then {until_evicted}; fi", queue="preempting")
    until(lambda: "ready" in log_of(low))

    high = client.submit(f"echo high {note}", queue="preempting", priority=1)

    assert (high.wait().state, low.wait().state) == ("succeeded", "succeeded")
    assert (tmp_path / "order").read_text().split() == ["low", "low-saved", "high", "low"]
    evicted, _ = low.attempts()
    assert evicted.cause == "preempted"
    assert evicted.reason == "preempted by a job of higher priority in queue preempting (1 over 0)"
    assert evicted.ended_at <= high.attempts()[0].admitted_at


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_running_job_names_a_demand_that_no_node_could_meet(demanding, kind):
    job = demanding[kind]
    reaches(job, "running")
    until(lambda: f"wait for a node with {TOO_LARGE[kind][1]}," in job.info().reason, job.info, patience=90)
