"""Converts the pod template of a head or worker group to the size of a node."""

import re
from dataclasses import dataclass, field
from typing import Any

from raygate.domain.quantities import parse_quantity
from raygate.domain.rayjob.advice import PRIVILEGE, PROFILE, REFUSED, SECRET
from raygate.domain.rayjob.fields import Fields, without_empty

_RESTRICTIONS = {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "privileged": False}
_USUAL_GPU = "nvidia.com/gpu"
_GPU = re.compile(r".*gpu|nvidia\.com/mig-\d+g\.\d+gb")  # What KubeRay counts as one.


@dataclass
class PodReader:
    """Reads each group's pod, and collects the image and variables, which all nodes of a job share."""

    image: str = ""
    env: dict[str, str] = field(default_factory=dict)

    def node(self, group: Fields) -> dict[str, Any]:
        template = group.child("template")
        pod = template.child("spec")
        container, *sidecars = pod.children("containers") or [pod.child("containers")]
        for sidecar in sidecars:
            sidecar.refuse("", REFUSED["initContainers"])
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
        return without_empty(**node)

    def _read_env(self, container: Fields) -> None:
        for variable in container.children("env"):
            name, value = variable.text("name"), variable.text("value")
            if "$(" in value:
                variable.refuse("value", "$(NAME) is not expanded; write the value out")
            elif self.env.setdefault(name, value) != value:
                variable.refuse("value", "a variable has one value on all nodes")
            variable.close()


def _size(resources: Fields) -> dict[str, Any]:
    """Return a node's size from a container's limits, or from its requests where it has no limit."""
    requests, limits = resources.child("requests").rest, resources.child("limits").rest
    if any(str(limits.get(name, amount)) != str(amount) for name, amount in requests.items()):
        resources.ignore("requests", "a pod requests its limits")
    if "memory" in requests.keys() - limits.keys():
        resources.findings.ignored["a pod's memory request is also its limit"] = ["the lack of a memory limit"]
    resources.close()
    amounts = Fields(requests | limits, resources.place, resources.findings)
    node = {"cpu": amounts.take("cpu"), "memory": amounts.take("memory")}
    gpu = next((name for name in amounts.rest if _GPU.fullmatch(str(name))), _USUAL_GPU)
    if gpu != _USUAL_GPU:
        amounts.findings.ignored["it counts as a GPU, of the kind that the back end has"] = [f"the name {gpu}"]
    node["gpu"] = amounts.take(gpu)
    node["resources"] = {name: amounts.take(name) for name in list(amounts.rest) if "/" in name}
    amounts.close()
    return node


def _add_ray_resources(group: Fields, node: dict[str, Any]) -> None:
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


def _check_volumes(pod: Fields, container: Fields) -> None:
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
                advice = {"hostPath": PRIVILEGE, "secret": SECRET}
                volume.refuse(kind, advice.get(kind, "an operator can add volumes, in a profile"))


def _check_security(owner: Fields) -> None:
    context = owner.child("securityContext")
    for key, value in context.rest.items():
        only_drops = key == "capabilities" and isinstance(value, dict) and not value.get("add")
        if only_drops or _RESTRICTIONS.get(key) is value or value == {"type": "RuntimeDefault"}:
            context.ignore(key, PROFILE)
        else:
            context.refuse(key, PRIVILEGE)
