"""Limits what a job adds to its pods to what its profile grants."""

import posixpath
from typing import Any

from raygate.domain.capacity.kubernetes import KubernetesProfile
from raygate.domain.errors import Invalid
from raygate.domain.jobs.pods import IDS, Mount, Pod, is_within

_INSTEAD = {
    "configMap": "add the ConfigMap to the manifest's file, after a line `---`",
    "secret": "remove it and read a variable that --secret sets",
}


def granted(pod: Pod, profile: KubernetesProfile, profile_name: str) -> Pod:
    """Return the job's pod with each volume replaced by the profile's definition of it.

    Raise Invalid if the job asks for a volume, a service account or an id that the profile does not grant.
    """
    try:
        if pod.service_account not in (None, profile.service_account):
            raise Invalid(
                f"does not grant the service account {pod.service_account!r} (it has "
                f"{profile.service_account or 'none'}); remove it, or have an operator set it as the profile's "
                "kubernetes.service_account"
            )
        _check_ids(pod, profile)
        mounts = [kept for mount in pod.mounts if (kept := _granted_mount(mount, profile))]
    except Invalid as refusal:
        raise Invalid(f"profile {profile_name} {refusal}") from None
    return pod.model_copy(update={"mounts": mounts})


def check_needs_no_kubernetes(pod: Pod, backend_type: str) -> None:
    """Raise Invalid if the pod has a volume or a service account, which only Kubernetes can provide."""
    wanted = [f"the volume at {mount.path}" for mount in pod.mounts if mount.volume is not None]
    wanted += [f"the service account {pod.service_account!r}"] if pod.service_account else []
    if wanted:
        raise Invalid(f"clusters are {backend_type} and cannot have {' or '.join(wanted)}; remove that")


def _check_ids(pod: Pod, profile: KubernetesProfile) -> None:
    """Raise Invalid if the job sets a user or group id that the profile fixes, or sets any while it has volumes.

    An id decides whose files on a shared volume a pod can read.
    """
    template = profile.pod_template.get("spec") or {}
    containers = [each for each in template.get("containers") or () if each.get("name") == "ray"]
    fixed = {
        key: value for part in (template, *containers) for key, value in (part.get("securityContext") or {}).items()
    }
    has_volumes = profile.volume_mounts or profile.cache_claim or template.get("volumes")
    for key in IDS:
        if (wanted := pod.security_context.get(key)) in (None, fixed.get(key)):
            continue
        if fixed.get(key) is not None or has_volumes:
            why = f"sets {key} to {fixed[key]}" if fixed.get(key) is not None else "has volumes that others use too"
            raise Invalid(f"{why}, so a job cannot set {key} to {wanted}; remove that from its securityContext")


def _granted_mount(mount: Mount, profile: KubernetesProfile) -> Mount | None:
    """Return a job's mount as far as the profile grants it, or raise Invalid if the profile does not.

    Return None if the profile's own mount at that path already provides it.
    """
    sources = {volume.get("name"): {k: v for k, v in volume.items() if k != "name"} for volume in profile.volumes}
    theirs = [(each, sources[each.get("name")]) for each in profile.volume_mounts if each.get("name") in sources]
    there = next((pair for pair in theirs if str(pair[0].get("mountPath")).rstrip("/") == mount.path), None)
    if mount.volume is None:
        if there and (mount.contents() or not ("emptyDir" in there[1] or mount.path == "/dev/shm")):
            raise Invalid(f"has a volume of its own at {mount.path}; choose another path")
        return None if there else mount
    matches = [pair for pair in theirs if mount.volume and _describes(mount.volume, pair[1])]
    if not matches:
        offered = ", ".join(dict.fromkeys(_in_words(source) for _, source in theirs)) or "none"
        raise Invalid(
            f"does not grant the volume at {mount.path}, {_in_words(mount.volume)} (it has {offered}); "
            f"{_INSTEAD.get(next(iter(mount.volume), ''), 'remove it')}, or have an operator copy it into the "
            "profile's kubernetes.volumes and volume_mounts"
        )
    if there:
        if there not in matches or (mount.sub_path and mount.sub_path != there[0].get("subPath")):
            raise Invalid(f"has another volume or folder at {mount.path}; choose another path")
        if not mount.read_only or there[0].get("readOnly"):
            return None
    own, source = there or matches[0]
    if own.get("subPathExpr"):
        raise Invalid(f"grants {_in_words(source)} only at {own.get('mountPath')}; mount it there, as the profile does")
    # The job gets no more of the volume than the profile's own mount shows.
    top = posixpath.normpath(own["subPath"]) if own.get("subPath") else None
    if top and mount.sub_path and not is_within(mount.sub_path, top):
        raise Invalid(f"grants only the folder {top} of {_in_words(source)}; choose a subPath within it")
    read_only = mount.read_only or bool(own.get("readOnly"))
    volume = {"name": own["name"]} | source
    return mount.model_copy(update={"volume": volume, "sub_path": mount.sub_path or top, "read_only": read_only})


def _describes(wanted: Any, source: Any) -> bool:
    """Return whether every setting in the volume `wanted`, except readOnly, has the same value in `source`."""
    if not (isinstance(wanted, dict) and isinstance(source, dict)):
        return bool(wanted == source)
    return all(_describes(value, source.get(key)) for key, value in wanted.items() if key != "readOnly")


def _in_words(source: dict[str, Any]) -> str:
    """Describe a volume for a message, by its kind and its name."""
    kind, details = next(iter(source.items()), ("emptyDir", None))
    keys = ("claimName", "secretName", "name", "path", "driver")
    name = next((details[key] for key in keys if key in details), "") if isinstance(details, dict) else ""
    return f"{kind} {name}".strip()[:100]
