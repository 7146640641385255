"""Builds the Kubernetes objects for a job's additions to its pods: mounts, variables and rights. No I/O.

The job's mounted files are keys of the cluster's Secret. So they need no object or permission of their own, and are
deleted with the cluster.
"""

import base64
import copy

from raygate.backends.kubernetes.objects import Object
from raygate.domain.jobs.pods import Mount, Pod

_READ_AND_RUN = 0o555


def file_data(pod: Pod) -> dict[str, str]:
    """Return the files that a job mounts in its pods, encoded as the `data` of a Kubernetes Secret."""
    data: dict[str, str] = {}
    for number, mount in enumerate(pod.mounts):
        encoded = {name: base64.b64encode(text.encode()).decode() for name, text in mount.files.items()}
        data |= {key: (encoded | mount.binary_files)[name] for name, key in _file_keys(number, mount).items()}
    return data


def with_job_pod(template: Object, pod: Pod, secret: str) -> Object:
    """Return a copy of a pod template with the job's additions, which reach only Ray's container."""
    template = copy.deepcopy(template)
    spec = template["spec"]
    ray = spec["containers"][0]
    for number, mount in enumerate(pod.mounts):
        mounts = ray.setdefault("volumeMounts", [])
        there = next((each for each in mounts if each["mountPath"].rstrip("/") == mount.path), None)
        if there:
            # A mount of the profile or of Raygate stays. A job can only make it read-only.
            there |= {"readOnly": True} if mount.read_only else {}
            continue
        volume = mount.volume or {"name": f"job-{number}"} | _source(number, mount, secret)
        if not mount.volume:
            spec.setdefault("volumes", []).append(volume)
        options = ({"subPath": mount.sub_path} if mount.sub_path else {}) | (
            {"readOnly": True} if mount.read_only else {}
        )
        mounts.append({"name": volume["name"], "mountPath": mount.path} | options)
    taken = {variable["name"] for variable in ray.get("env", [])}
    if variables := [_variable(name, field) for name, field in pod.field_env.items() if name not in taken]:
        ray["env"] = [*ray.get("env", []), *variables]
    _lower_rights(spec, ray, pod)
    return template


def _file_keys(number: int, mount: Mount) -> dict[str, str]:
    return {name: f"file-{number}-{index}" for index, name in enumerate(sorted(mount.files | mount.binary_files))}


def _source(number: int, mount: Mount, secret: str) -> Object:
    if items := [{"key": key, "path": name} for name, key in _file_keys(number, mount).items()]:
        return {"secret": {"secretName": secret, "items": items, "defaultMode": _READ_AND_RUN}}
    medium = {"medium": "Memory"} if mount.in_memory else {}
    return {"emptyDir": medium | ({"sizeLimit": str(mount.size)} if mount.size else {})}


def _variable(name: str, field: str) -> Object:
    is_resource = field.startswith(("limits.", "requests."))
    origin = {"resourceFieldRef": {"resource": field}} if is_resource else {"fieldRef": {"fieldPath": field}}
    return {"name": name, "valueFrom": origin}


def _lower_rights(spec: Object, ray: Object, pod: Pod) -> None:
    for key, value in pod.security_context.items():
        context = (spec if key == "fsGroup" else ray).setdefault("securityContext", {})
        if key == "capabilities" and isinstance(value, dict):
            given = context.get(key, {})
            context[key] = given | {"drop": list(dict.fromkeys([*given.get("drop", []), *value.get("drop", [])]))}
        elif not (isinstance(value, dict) and (key in context or key in spec.get("securityContext", {}))):
            context[key] = value  # A seccomp or AppArmor profile that is set already may be the stricter one.
