"""One cluster with a worker pod, from a RayJob manifest to an empty namespace."""

import subprocess

import pytest
import yaml

from tests.support.gateway import log_of
from tests.support.waiting import PATIENCE
from tests.system.kubernetes.kube import RAY_IMAGE, contents, head_pod, items, kubectl, profile, unique
from tests.system.kubernetes.prepared import becomes_empty, configuration, output_of, serving

NAME = unique("workers")
NODE_LABELS = {"kubernetes.io/os": "linux"}
TOLERATION = {"key": "example.com/spot", "operator": "Equal", "value": "yes", "effect": "NoSchedule"}
SCRIPT = """
import os, socket, time, ray

task = ray.remote(resources={"special": 1})(lambda: socket.gethostname())
print(os.environ["GREETING"], "from", ray.get(task.remote()))
while not os.path.exists("/tmp/go-on"):
    time.sleep(0.1)
print("the last line")
"""


def group(memory, **parameters):
    container = {"name": "ray", "image": RAY_IMAGE, "resources": {"limits": {"cpu": "100m", "memory": memory}}}
    return {"rayStartParams": parameters, "template": {"spec": {"containers": [container]}}}


def ray_job(job_id, entrypoint):
    workers = {"groupName": "small", "replicas": 1} | group("1Gi", resources='"{\\"special\\": 1}"')
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {"name": "sample"},
        "spec": {
            "jobId": job_id,
            "entrypoint": entrypoint,
            "runtimeEnvYAML": "working_dir: code\nenv_vars: {GREETING: hello}",
            "shutdownAfterJobFinishes": True,
            "rayClusterSpec": {"headGroupSpec": group("2Gi"), "workerGroupSpecs": [workers]},
        },
    }


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    config = configuration(
        NAME,
        flavor={"node_labels": NODE_LABELS, "tolerations": [TOLERATION]},
        profiles={"default": profile(image="localhost/never-used")},
    )
    config["projects"]["default"]["registries"] = [RAY_IMAGE.rpartition(":")[0]]
    with serving(tmp_path_factory.mktemp("gateway"), config) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "code").mkdir()
    (folder / "code" / "main.py").write_text(SCRIPT)
    (folder / "first.yaml").write_text(yaml.safe_dump(ray_job("first", "python main.py")))
    (folder / "second.yaml").write_text(yaml.safe_dump(ray_job("second", "ls")))
    return folder


@pytest.fixture(scope="module")
def run(gateway, folder):
    """`raygate run`, following a job that waits for a sign before it ends."""
    command = ["raygate", "run", "-f", folder / "first.yaml"]
    with subprocess.Popen(command, env=gateway.user_environment(), stdout=subprocess.PIPE, text=True) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module")
def greeting(run):
    return next(line for line in run.stdout if line.startswith("hello from"))


@pytest.fixture(scope="module")
def cluster(gateway, greeting):
    return gateway.client().job("first").info().cluster


def test_a_task_runs_on_the_worker_pod_and_the_log_streams_while_the_job_runs(gateway, greeting):
    (worker,) = items("pods", NAME, "-lray.io/group=small")
    assert greeting == f"hello from {worker['metadata']['name']}\n"
    assert gateway.client().job("first").info().state == "running"


def test_the_flavors_labels_and_tolerations_reach_the_pods(cluster):
    pods = items("pods", NAME)
    assert len(pods) == 2
    for pod in pods:
        assert pod["spec"]["nodeSelector"] == NODE_LABELS
        assert pod["spec"]["tolerations"].count(TOLERATION) == 1
    (workload,) = items("workloads", NAME)
    assert {part["flavors"]["cpu"] for part in workload["status"]["admission"]["podSetAssignments"]} == {NAME}


@pytest.mark.parametrize("command", [("status", "first"), ("cluster", "ls")])
def test_the_cli_shows_the_pods_their_nodes_and_the_flavor(gateway, cluster, command):
    rows = [line.split() for line in output_of(gateway, *command).splitlines()]
    for pod in items("pods", NAME):
        role = "head" if pod["metadata"]["labels"]["ray.io/node-type"] == "head" else "small"
        assert [pod["metadata"]["name"], cluster, role, pod["spec"]["nodeName"], "Ready"] in rows
    assert any(NAME in row for row in rows)


def test_the_command_ends_with_the_job_and_the_next_job_finds_the_cluster_warm(gateway, folder, run, cluster):
    kubectl("exec", "-n", NAME, head_pod(NAME, cluster), "--", "touch", "/tmp/go-on")
    assert "the last line\n" in run.stdout
    assert run.wait(PATIENCE) == 0
    assert "main.py" in output_of(gateway, "run", "-f", folder / "second.yaml")
    assert [attempt.cluster for attempt in gateway.client().job("second").attempts()] == [cluster]


def test_a_released_cluster_leaves_nothing_in_the_namespace_and_the_log_stays(gateway, greeting, cluster):
    """The last, as it takes the cluster that the others share."""
    kinds = {name.partition("/")[0].partition(".")[0] for name in contents(NAME)}
    assert kinds == {"raycluster", "workload", "pod", "service", "secret", "networkpolicy"}
    gateway.client().delete_cluster(cluster, force=True)
    becomes_empty(NAME)
    assert greeting in log_of(gateway.client().job("first"))
