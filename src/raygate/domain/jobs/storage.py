"""A job's storage: a folder or URI that is the same in all its attempts."""

import re
from dataclasses import dataclass

from raygate.domain.capacity.kubernetes import KubernetesProfile
from raygate.domain.errors import Invalid
from raygate.domain.names import random_name

_HOME_OF = "~"
CLAIM_PATH = "/var/lib/raygate/storage"
"""Where a cluster's pods have the project's volume claim."""
_CLAIM_SCHEME = "pvc://"
_VOLUME = "raygate-storage"
_CLAIM = re.compile(r"pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?")
_URI = re.compile(r"[a-z][a-z0-9+.-]*://(?![^/]*:[^/]*@)[^\s/?#][^\s?#]*")
LONGEST_PATH = 1000


@dataclass(frozen=True, kw_only=True)
class Storage:
    project: str
    """Whose code writes to it."""
    backend: str
    """That of the first attempt to get it."""
    root: str
    """The project's `storage` at that time."""
    key: str
    """Its name under the root. Never used twice."""


def check_root(root: str) -> str:
    root = root.rstrip("/")
    if root.startswith((_CLAIM_SCHEME, "file:")):
        valid = bool(_CLAIM.fullmatch(root))
    else:
        valid = root.isprintable() and (root.startswith("/") or bool(_URI.fullmatch(root)))
    if not valid:
        raise ValueError(
            "write it as an absolute folder, as pvc://CLAIM, or as a URI such as s3://BUCKET/PREFIX "
            "with no password and no query"
        )
    return root


def default_root(run_as: str | None) -> str:
    """Return the root of a local cluster's jobs if their project names none: in the data folder, or in a home."""
    return _HOME_OF + run_as if run_as else ""


def is_default(root: str) -> bool:
    return not root or root.startswith(_HOME_OF)


def user_of(root: str) -> str | None:
    """Return the OS user in whose home a default root lies, or None if it lies in the data folder."""
    return root.removeprefix(_HOME_OF) or None


def claim_of(root: str | None) -> str | None:
    return root.removeprefix(_CLAIM_SCHEME) if root and root.startswith(_CLAIM_SCHEME) else None


def is_uri(root: str) -> bool:
    return not is_default(root) and not root.startswith(("/", _CLAIM_SCHEME))


def new_key(job_id: str) -> str:
    """It begins with the id, for those who look at the root."""
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', job_id)[:60].lstrip('-')}-{random_name(10)}".lstrip("-")


def parts_of(path: str) -> list[str]:
    """Split a path within a storage. Raises Invalid if it could lead out."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in path or len(path) > LONGEST_PATH:
        raise Invalid(f"{path[:60]!r} is not a path within a job's storage; write it like checkpoints/model.pt")
    return parts


def with_claim(profile: KubernetesProfile, project: str, root: str | None) -> KubernetesProfile:
    """The profile, with the project's own part of its volume claim mounted, if `root` names one."""
    if (claim := claim_of(root)) is None:
        return profile
    mount = {"name": _VOLUME, "mountPath": CLAIM_PATH, "subPath": f"storage-{project}"}
    return profile.model_copy(
        update={"volumes": [*profile.volumes, _volume(claim)], "volume_mounts": [*profile.volume_mounts, mount]}
    )


def mounts(profile: KubernetesProfile, claim: str) -> bool:
    return _volume(claim) in profile.volumes


def _volume(claim: str) -> dict[str, object]:
    return {"name": _VOLUME, "persistentVolumeClaim": {"claimName": claim}}
