"""The cluster under test, as kubectl sees it, and configurations that fit on it."""

import json
import os
import subprocess
from contextlib import contextmanager

from raygate.backends.kuberay.kueue import Kueue
from raygate.backends.kuberay.status import permissions
from raygate.domain.names import random_name

KUBECONFIG = os.environ["RAYGATE_TEST_KUBECONFIG"]
RAY_IMAGE = os.environ["RAYGATE_TEST_RAY_IMAGE"]
BACKEND = {"type": "kuberay", "kubeconfig": KUBECONFIG}
HEAD = {"cpu": "100m", "memory": "2Gi"}


def profile(ray=None, **settings):
    """A small one. `ray` is merged over Ray's container."""
    pod = {"terminationGracePeriodSeconds": 1, "containers": [{"name": "ray", **(ray or {})}]}
    kubernetes = {"pod_template": {"spec": pod}} | settings.pop("kubernetes", {})
    return {"image": RAY_IMAGE, "head": HEAD, "kubernetes": kubernetes} | settings


def restrict(namespace):
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")


def unique(word):
    return f"{word}-{random_name(5)}"


def kubectl(*arguments, stdin=None):
    command = ["kubectl", "--kubeconfig", KUBECONFIG, *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


def create(api_version, kind, name, namespace=None, labels=None, **fields):
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    kubectl(
        "create", "-f-", stdin=json.dumps({"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields})
    )


def items(kinds, namespace="default", *arguments):
    return json.loads(kubectl("get", kinds, "-n", namespace, "-ojson", *arguments))["items"]


def contents(namespace):
    """All that a cluster could leave behind. The chart's own roles are no part of that."""
    kinds = "rayclusters,workloads,pods,services,secrets,networkpolicies,serviceaccounts,roles,rolebindings"
    kinds += ",certificates,certificaterequests"
    names = kubectl("get", kinds, "-n", namespace, "-oname", "-lapp.kubernetes.io/managed-by!=Helm")
    return set(names.split()) - {"serviceaccount/default"}


@contextmanager
def bystander(namespace):
    """A pod that is no part of any cluster. Yields a function that runs Python in it, and returns the output."""
    security = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {"name": "it", "image": RAY_IMAGE, "command": ["sleep", "1000"], "securityContext": security}
    create("v1", "Pod", "bystander", namespace, spec={"containers": [container], "terminationGracePeriodSeconds": 0})
    try:
        kubectl("wait", "--for=condition=Ready", "pod/bystander", "-n", namespace, "--timeout=300s")
        yield lambda script, *words: kubectl("exec", "-n", namespace, "bystander", "--", "python", "-c", script, *words)
    finally:
        kubectl("delete", "pod", "bystander", "-n", namespace)


def head_pod(namespace, cluster):
    (pod,) = items("pods", namespace, f"-lray.io/cluster={cluster},ray.io/node-type=head")
    return pod["metadata"]["name"]


def own_kubeconfig():
    return json.loads(kubectl("config", "view", "--minify", "--flatten", "-ojson"))


def kubeconfig_with(folder, user):
    config = own_kubeconfig()
    config["users"][0]["user"] = user
    (folder / "kubeconfig").write_text(json.dumps(config))
    return folder / "kubeconfig"


def least_account(namespace):
    """The token of a new account named least, with only the permissions that `kube status` asks for."""
    rules = [
        {"apiGroups": [kind.group], "resources": [f"{kind.plural}/{part}".rstrip("/")], "verbs": verbs}
        for kind, part, verbs in permissions(Kueue("v1beta2"), in_cluster=False)
    ]
    create("rbac.authorization.k8s.io/v1", "Role", "least", namespace, rules=rules)
    kubectl("create", "serviceaccount", "least", "-n", namespace)
    bind_least(namespace)
    flavors = f"least-{namespace}"
    kubectl("create", "clusterrole", flavors, "--verb=get", "--resource=resourceflavors.kueue.x-k8s.io")
    kubectl("create", "clusterrolebinding", flavors, f"--clusterrole={flavors}", f"--serviceaccount={namespace}:least")
    return kubectl("create", "token", "least", "-n", namespace).strip()


def bind_least(namespace):
    kubectl("create", "rolebinding", "least", "--role=least", f"--serviceaccount={namespace}:least", "-n", namespace)
