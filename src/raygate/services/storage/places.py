"""Where a storage lies, as a cluster's jobs see it and as the gateway does."""

from pathlib import Path

from raygate.backends.local.launch import os_user
from raygate.blobs.trees import BucketTree, FolderTree, Tree
from raygate.domain.capacity.clusters import ClusterSpec
from raygate.domain.jobs.storage import CLAIM_PATH, DEFAULT_ROOT, claim_of, is_uri, mounts
from raygate.services.gateway import Gateway

_IN_A_HOME = (".local", "share", "raygate", "storage")


def root_on_cluster(gateway: Gateway, root: str, cluster: ClusterSpec) -> str | None:
    """The folder or URI by which the cluster's jobs reach a root, or None if they cannot."""
    if claim := claim_of(root):
        return CLAIM_PATH if mounts(cluster.kubernetes, claim) else None
    if root != DEFAULT_ROOT:
        return root
    if gateway.backends.local(cluster.backend) is None:
        return None
    base, inner = _default_root(gateway, cluster.project, cluster.run_as)
    return str(base.joinpath(*inner)) if base.is_dir() else None  # A system user may have no home.


def tree_of(gateway: Gateway, project: str, root: str) -> Tree | None:
    """The gateway's own way to a root, or None if it has none."""
    if claim_of(root):
        return None
    if is_uri(root):
        return BucketTree(root) if root.startswith(BucketTree.SCHEMES) else None
    if root != DEFAULT_ROOT:
        return FolderTree(Path(root), ())
    settings = gateway.config.projects.get(project)
    return FolderTree(*_default_root(gateway, project, settings.run_as if settings else None))


def _default_root(gateway: Gateway, project: str, run_as: str | None) -> tuple[Path, tuple[str, ...]]:
    """A folder that no job can replace, and the way from there. A `run_as` user cannot enter the data folder."""
    if run_as:
        return Path(os_user(run_as).pw_dir), (*_IN_A_HOME, project)
    return gateway.data_dir, ("storage", project)
