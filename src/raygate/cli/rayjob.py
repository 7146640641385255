"""A KubeRay RayJob as a job's spec. No field is dropped in silence: it is used, remarked on, or refused."""

import difflib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from raygate.domain.errors import Invalid
from raygate.domain.quantities import parse_quantity
from raygate.domain.yaml_files import load_mapping

_OURS = "Raygate sets up the cluster's connections and its own submitter"
_IDLE = "the profile's idle_timeout decides when a cluster goes"
_FLAVOR = "the queue's flavors decide where pods run"
_PROFILE = "the profile decides this"
_PRIVILEGE = "a job cannot give itself privileges; an operator can, in a profile"
_SECRET = "use `raygate secret set` and --secret"

# Fields whose absence leaves the job doing the same, by what takes their place.
_IGNORED = {
    key: why
    for why, keys in {
        _OURS: "submissionMode submitterConfig managedBy authOptions headService headServiceAnnotations serviceType "
        "ports dashboard-host dashboard-port port metrics-export-port block disable-usage-stats include-dashboard "
        "node-ip-address enableIngress ingressOptions livenessProbe readinessProbe startupProbe restartPolicy",
        _IDLE: "shutdownAfterJobFinishes ttlSecondsAfterFinished deletionStrategy deletionPolicy",
        _FLAVOR: "nodeSelector tolerations affinity topologySpreadConstraints schedulerName priorityClassName",
        _PROFILE: "imagePullPolicy imagePullSecrets autoscalerOptions idleTimeoutSeconds upgradeStrategy scaleStrategy "
        "terminationGracePeriodSeconds object-store-memory ephemeral-storage priority historyServerOptions",
        "the image decides the version of Ray": "rayVersion",
        "the project decides the namespace": "namespace",
        "Raygate makes the objects; for the job's own notes use spec.metadata": "metadata labels annotations",
    }.items()
    for key in keys.split()
}
# Advice for the refusals that are common. Any other field is refused too.
_REFUSED = {
    key: why
    for why, keys in {
        _PRIVILEGE: "serviceAccountName serviceAccount hostNetwork hostPID hostIPC runtimeClassName",
        _SECRET: "envFrom valueFrom",
        "only Ray runs in a pod; an operator can add to it in a profile": "initContainers lifecycle command args",
        "the command runs on the cluster, and there is no submitter pod": "submitterPodTemplate",
    }.items()
    for key in keys.split()
}
_RESTRICTIONS = {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "privileged": False}
_USUAL_GPU = "nvidia.com/gpu"
_GPU = re.compile(r".*gpu|nvidia\.com/mig-\d+g\.\d+gb")  # What KubeRay counts as one.


@dataclass
class _Report:
    source: str
    ignored: dict[str, list[str]] = field(default_factory=dict)
    refused: dict[str, list[str]] = field(default_factory=dict)


class _Fields:
    """One mapping of the manifest. Whatever has not been taken from it when it is closed is reported."""

    def __init__(self, data: object, place: str, report: _Report) -> None:
        if not isinstance(data, dict | None):
            raise Invalid(f"{report.source}: {place} must hold keys with values")
        self.rest: dict[str, Any] = {key: value for key, value in (data or {}).items() if value is not None}
        self.place, self.report = place, report
        self._known: list[str] = []

    def take(self, key: str, default: Any = None) -> Any:
        self._known.append(key)
        return self.rest.pop(key, default)

    def text(self, key: str) -> str:
        value = self.take(key, "")
        if isinstance(value, dict | list):
            raise Invalid(f"{self.report.source}: {self.at(key)} must be a string")
        return str(value)

    def count(self, key: str) -> int | None:
        text = self.text(key)
        if text and not (text.isdecimal() and len(text) < 20):
            raise Invalid(f"{self.report.source}: {self.at(key)} must be a whole number")
        return int(text) if text else None

    def child(self, key: str) -> "_Fields":
        return _Fields(self.take(key), self.at(key), self.report)

    def children(self, key: str) -> list["_Fields"]:
        if not isinstance(items := self.take(key, []), list):
            raise Invalid(f"{self.report.source}: {self.at(key)} must be a list")
        return [_Fields(item, f"{self.at(key)}[{index}]", self.report) for index, item in enumerate(items)]

    def json_object(self, key: str) -> dict[str, Any]:
        try:
            value = json.loads(self.text(key).strip().strip("'") or "{}")
            value = json.loads(value) if isinstance(value, str) else value  # rayStartParams are quoted for a shell.
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise Invalid(f"{self.report.source}: {self.at(key)} must be a string that holds a JSON object")
        return value

    def at(self, key: str) -> str:
        return ".".join(filter(None, [self.place, key]))

    def ignore(self, key: str, why: str) -> None:
        self.report.ignored.setdefault(why, []).append(self.at(key).removeprefix("spec.rayClusterSpec."))

    def refuse(self, key: str, why: str) -> None:
        self.report.refused.setdefault(why, []).append(self.at(key).removeprefix("spec.rayClusterSpec."))

    def close(self) -> None:
        for key, value in self.rest.items():
            if key in _IGNORED and value not in ({}, []):
                self.ignore(key, _IGNORED[key])
            elif value is not False and value not in ({}, [], ""):
                near = difflib.get_close_matches(str(key), self._known, n=1, cutoff=0.85)
                otherwise = f"did you mean {near[0]!r}?" if near else "Raygate has nothing like it"
                self.refuse(key, _REFUSED.get(key, otherwise))


def convert(manifest: dict[str, Any], source: str) -> tuple[dict[str, Any], list[str]]:
    """The spec, not yet validated, and remarks on what was left out. Raises Invalid with all that is refused."""
    report = _Report(source)
    root = _Fields(manifest, "", report)
    if not root.text("apiVersion").startswith("ray.io/"):
        raise Invalid(f"{source}: a RayJob's apiVersion is ray.io/v1")
    root.take("kind"), root.take("status")
    identity, fields = root.child("metadata"), root.child("spec")
    name, labels = identity.text("name") or identity.text("generateName"), identity.child("labels")
    spec = {
        "queue": labels.text("kueue.x-k8s.io/queue-name"),
        "priority": labels.text("kueue.x-k8s.io/priority-class"),
        "command": fields.text("entrypoint"),
        "id": fields.text("jobId"),
        "metadata": ({"job_name": name} if name else {}) | fields.child("metadata").rest,
        "runtime_env": load_mapping(fields.text("runtimeEnvYAML"), f"{source}: spec.runtimeEnvYAML"),
        "retries": fields.take("backoffLimit"),
        "timeout": fields.take("activeDeadlineSeconds"),
        "start_timeout": fields.take("preRunningDeadlineSeconds"),
        "driver": _present(
            cpus=fields.take("entrypointNumCpus"),
            gpus=fields.take("entrypointNumGpus"),
            resources=fields.json_object("entrypointResources"),
        ),
    }
    if spec["timeout"]:
        report.ignored["it limits the time spent running; --start-timeout limits the start"] = [
            "the cluster's start in spec.activeDeadlineSeconds"
        ]
    if fields.take("suspend") and not spec["queue"]:  # With a queue it only means "wait for Kueue".
        fields.refuse("suspend", "a job starts as soon as its queue admits it")
    _add_cluster(fields, spec)
    for key in labels.rest:
        labels.ignore(key, _IGNORED["labels"])
    for key in identity.rest:
        identity.ignore(key, _IGNORED.get(key, _IGNORED["metadata"]))
    fields.close()
    root.close()
    if report.refused:
        lines = (f"\n  {', '.join(places)}: {why}" for why, places in report.refused.items())
        raise Invalid(f"{source} has fields that Raygate cannot honour; remove or correct them:{''.join(lines)}")
    return _present(**spec), [f"ignoring {', '.join(places)}: {why}" for why, places in report.ignored.items()]


def _present(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, "", {})}


def _add_cluster(fields: _Fields, spec: dict[str, Any]) -> None:
    selector, cluster = fields.child("clusterSelector"), fields.child("rayClusterSpec")
    name = selector.text("ray.io/cluster")
    selector.close()
    if name:
        spec["cluster"] = {"name": name}
        if cluster.rest:
            fields.ignore("rayClusterSpec", "clusterSelector names an existing cluster")
        return
    if not cluster.rest:
        return
    pods = _Pods()
    autoscaling = cluster.take("enableInTreeAutoscaling", False)
    head = pods.node(cluster.child("headGroupSpec"))
    workers = [_worker_group(group, pods, autoscaling) for group in cluster.children("workerGroupSpecs")]
    spec["cluster"] = {"head": head, "workers": workers, "autoscaling": autoscaling}
    spec["image"] = pods.image
    if pods.env:
        given = _Fields(spec["runtime_env"].get("env_vars"), "spec.runtimeEnvYAML.env_vars", fields.report).rest
        spec["runtime_env"]["env_vars"] = pods.env | given
        fields.report.ignored["it is set for the job on every node, and not for Ray's own processes"] = [
            "the scope of the containers' env"
        ]
    cluster.close()


def _worker_group(group: _Fields, pods: "_Pods", autoscaling: bool) -> dict[str, Any]:
    replicas, fewest, most = group.count("replicas") or 0, group.count("minReplicas") or 0, group.count("maxReplicas")
    if autoscaling and most is None:
        group.refuse("maxReplicas", "it is missing, and quota is charged for the cluster at its largest")
    if group.count("numOfHosts") not in (None, 1):
        group.refuse("numOfHosts", "a replica is one pod")
    replicas = max(fewest, replicas if most is None else min(replicas, most))  # KubeRay clamps it too.
    limits = {"min_replicas": fewest, "max_replicas": most} if autoscaling else {}
    return _present(name=group.text("groupName").lower(), replicas=replicas, **limits) | pods.node(group)


@dataclass
class _Pods:
    """Reads the groups' pods, and gathers what a job has only one of."""

    image: str = ""
    env: dict[str, str] = field(default_factory=dict)

    def node(self, group: _Fields) -> dict[str, Any]:
        template = group.child("template")
        pod = template.child("spec")
        container, *sidecars = pod.children("containers") or [pod.child("containers")]
        for sidecar in sidecars:
            sidecar.refuse("", _REFUSED["initContainers"])
        container.take("name")
        image = container.text("image")
        if image and self.image not in ("", image):
            container.refuse("image", "all nodes of a cluster run one image")
        self.image = self.image or image
        self._read_env(container)
        _check_volumes(pod, container)
        _check_security(pod)
        _check_security(container)
        node = _size(container.child("resources"))
        _add_ray_resources(group, node)
        for fields in (container, pod, template, group):
            fields.close()
        return _present(**node)

    def _read_env(self, container: _Fields) -> None:
        for variable in container.children("env"):
            name, value = variable.text("name"), variable.text("value")
            if "$(" in value:
                variable.refuse("value", "$(NAME) is not expanded; write the value out")
            elif self.env.setdefault(name, value) != value:
                variable.refuse("value", "a variable has one value on all nodes")
            variable.close()


def _size(resources: _Fields) -> dict[str, Any]:
    """A limit is what Ray gets, and a request counts where there is none."""
    requests, limits = resources.child("requests").rest, resources.child("limits").rest
    if any(str(limits.get(name, amount)) != str(amount) for name, amount in requests.items()):
        resources.ignore("requests", "a pod requests its limits")
    if "memory" in requests.keys() - limits.keys():
        resources.report.ignored["a pod's memory request is also its limit"] = ["the lack of a memory limit"]
    resources.close()
    amounts = _Fields(requests | limits, resources.place, resources.report)
    node = {"cpu": amounts.take("cpu"), "memory": amounts.take("memory")}
    gpu = next((name for name in amounts.rest if _GPU.fullmatch(str(name))), _USUAL_GPU)
    if gpu != _USUAL_GPU:
        amounts.report.ignored["it counts as a GPU, of the kind that the back end has"] = [f"the name {gpu}"]
    node["gpu"] = amounts.take(gpu)
    node["resources"] = {name: amounts.take(name) for name in list(amounts.rest) if "/" in name}
    amounts.close()
    return node


def _add_ray_resources(group: _Fields, node: dict[str, Any]) -> None:
    params, declared = group.child("rayStartParams"), group.child("resources")
    for key, param in (("cpu", "num-cpus"), ("gpu", "num-gpus"), ("memory", "memory")):
        for fields, name in ((params, param), (declared, key), (declared, key.upper())):
            if (amount := fields.take(name)) is None:
                continue
            if key == "cpu" and _same(amount, 0):
                fields.ignore(name, "Ray may use the CPUs of every node")
            elif _same(amount, node[key] or 0):
                continue
            elif node[key] is None and key != "gpu":
                node[key] = amount
            else:
                report = fields.refuse if key == "gpu" else fields.ignore
                report(name, "Ray is given what the container has")
    node["resources"] |= params.json_object("resources") | declared.rest
    params.close()
    if group.take("labels"):
        group.refuse("labels", "nodes cannot be given Ray labels; use custom resources")


def _same(one: object, other: object) -> bool:
    try:
        return parse_quantity(one) == parse_quantity(other)
    except ValueError:
        return False


def _check_volumes(pod: _Fields, container: _Fields) -> None:
    if container.take("volumeMounts") and not pod.rest.get("volumes"):
        container.refuse("volumeMounts", "an operator can add volumes, in a profile")
    for volume in pod.children("volumes"):
        volume.take("name")
        for kind in volume.rest or ["emptyDir"]:
            if kind == "emptyDir":
                volume.ignore(kind, "scratch files go to the container's own disk")
            elif kind == "configMap":
                volume.refuse(kind, "send the files with --working-dir, and name them by relative paths")
            else:
                advice = {"hostPath": _PRIVILEGE, "secret": _SECRET}
                volume.refuse(kind, advice.get(kind, "an operator can add volumes, in a profile"))


def _check_security(owner: _Fields) -> None:
    context = owner.child("securityContext")
    for key, value in context.rest.items():
        only_drops = key == "capabilities" and isinstance(value, dict) and not value.get("add")
        if only_drops or _RESTRICTIONS.get(key) is value or value == {"type": "RuntimeDefault"}:
            context.ignore(key, _PROFILE)
        else:
            context.refuse(key, _PRIVILEGE)
