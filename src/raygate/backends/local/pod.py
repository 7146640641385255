"""Imitates a job's additions to its pods on a local cluster, which has no pods.

Nothing can be mounted there, so each mount is a folder inside the cluster's own, and its path is replaced in what the
job runs.
"""

import math
import socket
from pathlib import Path

from raygate.domain.capacity.clusters import ClusterSpec
from raygate.domain.jobs.pods import Pod, relocated

_ON_EVERY_MACHINE = ("/tmp", "/tmp/ray", "/dev/shm")


def moved_mounts(pod: Pod, folder: Path) -> dict[str, str]:
    """Return the real place of each mount, by the path that the job knows."""
    paths = [mount.path for mount in pod.mounts if mount.path not in _ON_EVERY_MACHINE]
    return {path: f"{folder}/mounts{path}" for path in paths + [path for m in pod.mounts for path in m.contents()]}


def write_mounts(pod: Pod, folder: Path) -> None:
    """Create a job's mounts as folders and files under `folder`, with the mount paths in their text replaced."""
    moved = moved_mounts(pod, folder)
    files = {path: content for mount in pod.mounts for path, content in mount.contents().items()}
    # In code, a bare /app or /data may just as well be a URL's path.
    certain = {path: place for path, place in moved.items() if path in files or path.count("/") > 1}
    for path, place in moved.items():
        (Path(place).parent if path in files else Path(place)).mkdir(parents=True, exist_ok=True)
    for mount in pod.mounts:
        texts = {text.encode() for text in mount.files.values()}
        for path, content in mount.contents().items():
            file = Path(moved[path])
            file.write_bytes(relocated(content.decode(), certain).encode() if content in texts else content)
            file.chmod(0o555)


def field_variables(name: str, spec: ClusterSpec, resources: dict[str, float]) -> dict[str, str]:
    """Return the variables that a pod would get from its own fields, with the nearest local value or else ""."""
    facts = {"metadata.name": name, "metadata.uid": name, "metadata.namespace": spec.project}
    facts |= {"spec.nodeName": socket.gethostname()}
    facts |= {f"status.{kind}": "127.0.0.1" for kind in ("podIP", "podIPs", "hostIP", "hostIPs")}
    for resource in ("cpu", "memory"):
        facts |= {f"{kind}.{resource}": str(math.ceil(resources.get(resource, 0))) for kind in ("limits", "requests")}
    return {variable: facts.get(field, "") for variable, field in spec.pod.field_env.items()}
