"""A cluster's shape for each run, and the refusal of one that could never run."""

import pytest

from raygate.domain.capacity.placement import place
from raygate.domain.capacity.planning import Submitter
from raygate.domain.errors import Invalid
from raygate.domain.jobs.specs import JobSpec
from tests.backends.configs import cluster_spec, configure

CONFIG = configure(
    backends={"kube": {"type": "kuberay"}},
    flavors={
        "cpu": {"backend": "kube"},
        "small": {"backend": "kube", "max_node": {"cpu": 4, "memory": "16Gi"}},
        "a100": {"backend": "kube", "max_node": {"cpu": 32, "memory": "64Gi", "gpu": 4}},
    },
    profiles={
        "default": {"shared": False, "images": {"3.11": "ray:311"}, "max_workers": 8, "max_node": {"cpu": 16}},
        "wide": {"shared": False, "images": {"3.12": "ray:312"}, "workers": [{"replicas": 2}]},
    },
    queues={
        "default": {"quota": {"cpu": {"cpu": 100, "gpu": 0}}},
        "mixed": {"quota": {"cpu": {"cpu": 100}, "a100": {"gpu": 16}}},
        "small": {"quota": {"small": {}}},
    },
    projects={"default": {"queues": ["default", "mixed", "small"]}},
)


@pytest.mark.parametrize(
    ("job", "sizes", "autoscaling"),
    [
        ({"workers": 3}, (3, 3, 3), False),
        ({"min_workers": 0, "max_workers": 5}, (0, 0, 5), True),
        ({"min_workers": 1, "workers": 2, "max_workers": 5}, (1, 2, 5), True),
        ({"max_workers": 6}, (2, 2, 6), True),
        ({"max_workers": 1}, (1, 1, 1), True),
        ({"min_workers": 1}, (1, 1, 2), True),
        ({"min_workers": 4, "max_workers": 4}, (4, 4, 4), False),
    ],
)
def test_a_run_sizes_its_workers(job, sizes, autoscaling):
    cluster = cluster_spec(CONFIG, profile="wide", **job)
    (group,) = cluster.workers
    assert (group.min_replicas, group.replicas, group.max_replicas) == sizes
    assert (cluster.autoscaling, cluster.shared) == (autoscaling, False)


def test_bounds_in_the_wrong_order_are_refused():
    with pytest.raises(Invalid, match=r"min_workers \(3\) is above max_workers \(2\)"):
        cluster_spec(CONFIG, min_workers=3, max_workers=2)


@pytest.mark.parametrize(
    ("job", "why", "offer"),
    [
        ({"gpus": 1}, "needs 1 gpu and the flavor has no GPUs", {"queue": "mixed"}),
        ({"cluster": {"workers": [{"gpu": 1}]}}, "the flavor has no GPUs", {"queue": "mixed"}),
        ({"queue": "small", "driver": {"gpus": 1}}, "its max_node names none", {"queue": "mixed"}),
        ({"queue": "small", "cpus": 8}, "needs 8 cpu and the flavor's nodes have 4 cpu, 16Gi", {"queue": "default"}),
        ({"max_workers": 9}, "9 workers and the profile allows 8", {"profile": "wide"}),
        ({"cluster": {"head": {"cpu": 20}}}, "the profile allows a node 16", {"profile": "wide"}),
        ({"profile": "default", "python": "3.12"}, "default has no Python 3.12 (there is: 3.11", {"profile": "wide"}),
    ],
)
def test_a_refusal_offers_what_would_work(job, why, offer):
    with pytest.raises(Invalid) as refusal:
        cluster_spec(CONFIG, **job)
    ((flag, value),) = offer.items()
    assert why in str(refusal.value)
    assert f"It could run with --{flag} {value}" in str(refusal.value)
    assert cluster_spec(CONFIG, **job | offer)


def test_nothing_is_offered_where_nothing_would_do():
    with pytest.raises(Invalid, match=r"needs 8 gpu and the flavor's nodes have 32 cpu, 64Gi memory, 4 gpu$"):
        cluster_spec(CONFIG, queue="mixed", cluster={"workers": [{"gpu": 8}]})


def test_a_gpu_job_passes_over_a_flavor_whose_quota_names_no_gpus():
    assert cluster_spec(CONFIG, queue="mixed").flavor == "cpu"
    assert cluster_spec(CONFIG, queue="mixed", gpus=1).flavor == "a100"


def test_where_nothing_is_said_of_gpus_a_job_may_ask_for_them():
    config = configure(backends={"kube": {"type": "kuberay"}}, profiles={"default": {"shared": False, "image": "ray"}})
    assert cluster_spec(config, gpus=1).largest()["gpu"] == 1


def test_an_attached_cluster_cannot_be_one_users():
    backends = {"lab": {"type": "attached", "url": "http://127.0.0.1:9"}}
    config = configure(backends=backends, profiles={"default": {"scope": "user"}})
    with pytest.raises(Invalid, match="gives each user their own"):
        place(config, JobSpec(command="true"), "default", "default", Submitter("ada"))
