"""raygate kube setup, status and teardown."""

import json

import yaml

from tests.kubernetes.kube import create, items, kubectl, unique
from tests.kubernetes.prepared import configuration, kube
from tests.support.gateway import GatewayProcess
from tests.support.waiting import until


def outcomes(output):
    return dict(line.split(": ") for line in output.splitlines())


def test_setup_can_be_repeated_and_teardown_removes_only_what_it_made(tmp_path):
    name = unique("setup")
    theirs, used = f"{name}-theirs", f"{name}-used"
    config = configuration(name, quota={"cpu": 3}, projects=["theirs", "used"], priority_classes={name: 5})
    config["flavors"][f"{name}-gpu"] = {"backend": "kube", "node_labels": {"example.com/gpu": "none-has-it"}}
    gateway = GatewayProcess(tmp_path, config)
    kubectl("create", "namespace", theirs)

    planned = list(yaml.safe_load_all(kube(gateway, "setup", "--dry-run")))
    before = kube(gateway, "status", exit_code=1)
    assert f"problem: there is no ClusterQueue {name}; `raygate kube setup` makes it" in before

    made = outcomes(kube(gateway, "setup"))
    assert len(made) == len(planned)
    assert made.pop(f"Namespace {theirs}") == "left alone, as setup did not make it"
    assert set(made.values()) == {"created"}
    config["queues"][name]["quota"][name]["cpu"] = 4
    gateway.write_config(config)
    again = outcomes(kube(gateway, "setup"))
    assert {item: again[item] for item in made if again[item] != "unchanged"} == {f"ClusterQueue {name}": "updated"}

    kubectl("wait", "--for=condition=Active", f"clusterqueue/{name}", "--timeout=120s")
    report = json.loads(kube(gateway, "status", "--json"))
    assert (report["kuberay"], report["kueue"], report["problems"]) == (True, "v1beta2", [])
    assert report["flavors"] == {name: [node["metadata"]["name"] for node in items("nodes")], f"{name}-gpu": []}
    assert report["queues"][name]["quota"] == {name: {"cpu": 4}}

    create("v1", "Secret", "precious", used)
    removed = outcomes(kube(gateway, "teardown"))
    assert removed.pop(f"Namespace {theirs}") == "left alone, as setup did not make it"
    assert removed.pop(f"Namespace {used}") == "kept, as it holds the Secret precious"
    assert set(removed.values()) == {"deleted"}

    def left():
        kinds = "namespaces,resourceflavors,clusterqueues,workloadpriorityclasses"
        return {item for item in kubectl("get", kinds, "-oname").split() if name in item}

    until(lambda: left() == {f"namespace/{theirs}", f"namespace/{used}"}, left)
    kubectl("delete", "namespace", theirs, used, "--wait=false")


def test_status_names_the_permissions_that_an_account_lacks(tmp_path):
    access = json.loads(kubectl("config", "view", "--minify", "--flatten", "-ojson"))
    access["users"][0]["user"] = {"token": kubectl("create", "token", "default", "-n", "default").strip()}
    (tmp_path / "kubeconfig").write_text(json.dumps(access))
    gateway = GatewayProcess(tmp_path, configuration("anywhere"))
    report = kube(gateway, "status", "--kubeconfig", tmp_path / "kubeconfig", exit_code=1)
    assert "in the namespace anywhere, no permission to create rayclusters, " in report
