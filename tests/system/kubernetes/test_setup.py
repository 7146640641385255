"""raygate kube setup, status and teardown."""

import json

import yaml

from tests.support.gateway import GatewayProcess
from tests.support.waiting import until
from tests.system.kubernetes.kube import KUBECONFIG, create, items, kubectl, profile, unique
from tests.system.kubernetes.prepared import configuration, kube, says, serving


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


def test_a_flavor_and_a_queue_that_exist_are_adopted_with_their_labels_and_tolerations(tmp_path):
    name, kueue = unique("adopted"), "kueue.x-k8s.io/v1beta2"
    node = items("nodes")[-1]["metadata"]["name"]
    taint = {"key": "example.com/reserved", "value": "yes", "effect": "NoSchedule"}
    spec = {"nodeLabels": {"kubernetes.io/hostname": node}, "nodeTaints": [taint]}
    create(kueue, "ResourceFlavor", name, spec=spec)
    resources = [{"name": resource, "nominalQuota": "1Ti"} for resource in ("cpu", "memory")]
    group = {"coveredResources": ["cpu", "memory"], "flavors": [{"name": name, "resources": resources}]}
    create(kueue, "ClusterQueue", f"{name}-theirs", spec={"namespaceSelector": {}, "resourceGroups": [group]})
    kubectl("create", "namespace", name)
    create(kueue, "LocalQueue", name, name, spec={"clusterQueue": f"{name}-theirs"})

    with serving(tmp_path, configuration(name, profiles={"default": profile({"command": ["sleep 1000"]})})) as gateway:
        assert outcomes(kube(gateway, "setup")) == {
            f"Namespace {name}": "left alone, as setup did not make it",
            f"ResourceFlavor {name}": (
                f"adopted, with node labels kubernetes.io/hostname={node} and tolerations example.com/reserved"
            ),
            f"LocalQueue {name}/{name}": f"adopted, with the ClusterQueue {name}-theirs",
        }
        says(gateway.client().submit("true"), "0 of 1 pods are ready")
        (pod,) = items("pods", name)
        assert (pod["spec"]["nodeSelector"], taint in pod["spec"]["tolerations"]) == (spec["nodeLabels"], True)
        assert json.loads(kube(gateway, "status", "--json"))["flavors"] == {name: [node]}
    kubectl("delete", f"namespace/{name}", f"clusterqueue/{name}-theirs", f"resourceflavor/{name}", "--wait=false")


def test_status_checks_the_operators_versions_through_the_default_kubeconfig(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", KUBECONFIG)
    name = unique("versions")
    gateway = GatewayProcess(tmp_path, configuration(name, backends={"kube": {"type": "kuberay"}}))
    kubectl("create", "namespace", name)
    for operator, image in {"a": "quay.io/kuberay/operator:v1.3.2", "b": "registry.k8s.io/kueue/kueue:v9.0.1"}.items():
        kubectl("create", "deployment", operator, f"--image={image}", "--replicas=0", "-n", name)
    try:
        report = kube(gateway, "status", exit_code=1)
    finally:
        kubectl("delete", "deployments", "--all", "-n", name)
        kubectl("delete", "namespace", name, "--wait=false")
    assert "problem: KubeRay 1.3.2 is too old; Raygate needs 1.4 or later" in report
    assert "warning: Kueue 9.0.1 is newer than" in report


def test_status_names_the_permissions_that_an_account_lacks(tmp_path):
    access = json.loads(kubectl("config", "view", "--minify", "--flatten", "-ojson"))
    access["users"][0]["user"] = {"token": kubectl("create", "token", "default", "-n", "default").strip()}
    (tmp_path / "kubeconfig").write_text(json.dumps(access))
    gateway = GatewayProcess(tmp_path, configuration("anywhere"))
    report = kube(gateway, "status", "--kubeconfig", tmp_path / "kubeconfig", exit_code=1)
    assert "in the namespace anywhere, no permission to create rayclusters, " in report
