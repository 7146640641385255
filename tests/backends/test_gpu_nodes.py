"""Which nodes of a RayCluster get a job's GPUs, and where its head goes."""

import pytest

from raygate.backends.kuberay.manifests import Manifests
from raygate.domain.capacity.clusters import COMMAND_RESOURCE
from raygate.domain.capacity.placement import place
from raygate.domain.errors import Invalid
from raygate.domain.jobs.specs import JobSpec
from tests.backends.configs import configure

TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists"}
LABELS = {"accelerator": "a100", "kubernetes.io/arch": "arm64"}
POOL = {"workers": [{"gpu": 8, "replicas": 2}]}


def option(job, profile=None, quota=None, **flavor):
    config = configure(
        backends={"kube": {"type": "kuberay"}},
        flavors={"a100": {"backend": "kube", "node_labels": LABELS, "tolerations": [TOLERATION]} | flavor},
        profiles={"default": profile or {}},
        queues={"default": {"quota": {"a100": quota or {}}}},
    )
    return place(config, JobSpec.parse({"command": "true"} | job), "default", "default").options["a100"]


def groups(*arguments, **keywords):
    spec = Manifests("demo", option(*arguments, **keywords).cluster, "it", "nvidia.com/gpu").ray_cluster({})["spec"]
    return [spec["headGroupSpec"], *spec["workerGroupSpecs"]]


@pytest.mark.parametrize(
    ("job", "profile", "nodes", "runs_command", "charged"),
    [
        ({"gpus": 2}, {}, [2], [0], 2),
        ({"gpus": 0.5}, {}, [1], [0], 1),
        ({"gpus": 2}, {"workers": [{}]}, [2, 0], [0], 2),
        ({"gpus": 2}, {"shared": False, "workers": [{}]}, [2, 0], [0], 2),
        ({"gpus": 2}, POOL, [0, 2], [1], 2),
        ({"gpus": 12}, POOL, [0, 6, 6], [], 12),
        ({"gpus": 2}, POOL | {"shared": False}, [0, 8, 8], [1, 2], 16),
        ({"gpus": 4, "workers": 4}, {}, [0, 1, 1, 1, 1], [], 4),
        ({"gpus": 1, "workers": 2}, {}, [1, 0, 0], [0], 1),
        ({"driver": {"gpus": 1}}, POOL, [0, 1], [], 1),
        ({}, POOL, [0, 0, 0], [], None),
    ],
)
def test_a_job_reaches_the_gpus_that_it_books(job, profile, nodes, runs_command, charged):
    pods = [group["rayStartParams"] for group in groups(job, profile) for _ in range(group.get("replicas", 1))]
    assert [int(pod["num-gpus"]) for pod in pods] == nodes
    assert [number for number, pod in enumerate(pods) if COMMAND_RESOURCE in pod.get("resources", "")] == runs_command
    planned = option(job, profile)
    assert (planned.charge.get("gpu"), planned.cluster.shared) == (charged, not charged)


def test_a_pod_without_gpus_is_shown_none_of_its_neighbours():
    containers = [group["template"]["spec"]["containers"][0] for group in groups({"gpus": 1}, POOL)]
    hidden = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert [hidden in container["env"] for container in containers] == [True, False]


def test_a_head_without_gpus_keeps_only_the_architecture_of_its_flavor():
    head, worker = (group["template"]["spec"] for group in groups({"gpus": 1}, POOL))
    assert (head["nodeSelector"], TOLERATION in head["tolerations"]) == ({"kubernetes.io/arch": "arm64"}, False)
    (avoided,) = head["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert avoided["preference"]["matchExpressions"] == [
        {"key": "accelerator", "operator": "NotIn", "values": ["a100"]}
    ]
    assert (worker["nodeSelector"], TOLERATION in worker["tolerations"]) == (LABELS, True)


@pytest.mark.parametrize(
    ("job", "profile", "quota", "apart"),
    [
        ({"gpus": 1}, {"workers": [{}]}, {}, False),
        ({"gpus": 1}, POOL | {"kubernetes": {"head_on_gpu_nodes": True}}, {}, False),
        ({}, {}, {"gpu": 8}, False),
        ({"workers": 1}, {}, {}, False),
        ({"workers": 1}, {}, {"gpu": 8}, True),
    ],
)
def test_only_a_head_that_has_workers_and_needs_no_gpu_leaves_a_gpu_flavor(job, profile, quota, apart):
    assert option(job, profile, quota).cluster.head_apart is apart


@pytest.mark.parametrize(("workers", "cpus"), [([{}], "0"), ([], "1")])
def test_a_head_that_has_workers_may_have_no_cpus(workers, cpus):
    head, *_ = groups({}, {"head": {"cpu": 0}, "workers": workers})
    assert head["rayStartParams"]["num-cpus"] == cpus


@pytest.mark.parametrize(
    ("job", "settings", "words"),
    [
        ({"gpus": 1}, {"profile": {"head": {"gpu": 0}}}, "needs 1 gpu and a cluster of profile default has 0"),
        ({"gpus": 4}, {"profile": {"max_node": {"gpu": 2}}}, "needs 4 gpu and the profile allows a node 2"),
        (
            {"gpus": 8, "workers": 2},
            {"profile": {"max_node": {"gpu": 2}}},
            "needs 4 gpu and the profile allows a node 2",
        ),
    ],
)
def test_what_cannot_be_had_is_refused_with_what_can(job, settings, words):
    with pytest.raises(Invalid, match=words):
        option(job, **settings)


@pytest.mark.parametrize(
    ("job", "profile", "tag"), [({}, {}, "py312"), ({}, {"python": "3.11"}, "py311"), ({"gpus": 1}, {}, "py312-gpu")]
)
def test_the_default_image_has_the_profiles_python(job, profile, tag):
    assert option(job, profile).cluster.image == f"rayproject/ray:2.61.0-{tag}"
