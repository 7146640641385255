"""A local job gets the GPUs that it books. Ray hands out indexes, so no real device is needed."""

import pytest

from raygate.domain.capacity.backend_config import Machine
from raygate.domain.capacity.placement import place
from raygate.domain.configuration.loading import load_config
from raygate.domain.errors import Invalid
from raygate.domain.jobs.specs import JobSpec
from tests.support.gateway import log_of, reaches
from tests.support.waiting import until

SEES = 'echo "[$CUDA_VISIBLE_DEVICES]"'
TASK_SEES = (
    "python -c 'import os, ray; ray.init(logging_level=50); task = ray.remote(num_cpus=2, num_gpus=1); "
    'print([ray.get(task(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).remote())])\''
)


def option(job, **sections):
    config = load_config(sections, Machine(cpu=8, memory=2**34, gpus=("0", "1"), python="3.11"))
    return place(config, JobSpec.parse({"command": "true"} | job), "default", "default").options["default"]


@pytest.mark.parametrize("sections", [{}, {"projects": {"other": {}}}, {"profiles": {"default": {"head": {"gpu": 2}}}}])
@pytest.mark.parametrize("job", [{"gpus": 1}, {"driver": {"gpus": 1}}])
def test_a_job_that_books_gpus_has_a_cluster_to_itself_and_pays_only_for_its_booking(sections, job):
    booked, plain = option(job, **sections), option({}, **sections)
    assert (booked.cluster.shared, booked.cluster.largest()["gpu"], booked.charge) == (False, 1, {"cpu": 1, "gpu": 1})
    assert (plain.cluster.shared, plain.cluster.largest().get("gpu")) == (True, None)
    assert booked.cluster.largest()["cpu"] == plain.cluster.largest()["cpu"] == 8


@pytest.mark.parametrize(
    ("job", "head", "words"),
    [({"gpus": 3}, {}, "the machine has 2"), ({"gpus": 1}, {"gpu": 0}, "profile default has 0")],
)
def test_more_than_the_machine_or_the_profile_has_is_refused(job, head, words):
    with pytest.raises(Invalid, match=words):
        option(job, profiles={"default": {"head": head}})


@pytest.mark.ray
@pytest.mark.slow
def test_scripts_and_tasks_see_exactly_what_their_job_booked(start_gateway, tmp_path):
    client = start_gateway({"backends": {"local": {"type": "local", "cpu": 4, "gpus": [4, 5]}}}).client()
    wait = f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    script, tasks = client.submit(f"{SEES}; {wait}", gpus=1), client.submit(f"{TASK_SEES}; {wait}", gpus=1)
    of_script, of_task = until(lambda: log_of(script)), until(lambda: log_of(tasks)).splitlines()[-1]
    assert (of_script, of_task) in [("[4]\n", "['5']"), ("[5]\n", "['4']")]  # Either cluster may start first.
    assert log_of(client.submit(SEES), follow=True) == "[]\n"
    (tmp_path / "go").touch()

    halves = [client.submit(f"{SEES}; sleep 600", gpus=0.5) for _ in range(3)]
    for half in halves:
        reaches(half, "running")
    assert len({until(lambda half=half: log_of(half)) for half in halves}) == 2


def test_a_shared_cluster_that_cannot_assign_them_says_so(start_gateway, stand_in):
    job = start_gateway({"backends": {"theirs": stand_in.attached()}}).client().submit("true", gpus=1)
    assert job.wait().state == "succeeded"
    assert any("its GPUs are only booked" in event.message for event in job.events())
