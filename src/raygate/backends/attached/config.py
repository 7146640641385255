"""The settings of an `attached` back end."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raygate.backends.attached.planner import AttachedPlanner
from raygate.backends.base import Backend, BackendContext, BackendFactory
from raygate.backends.kubernetes.access import KubernetesAccess
from raygate.domain.capacity.planning import ClusterRequest, Planner
from raygate.domain.errors import missing_extra
from raygate.domain.model import Duration, ShortText

# Checked here, because an HTTP client that refuses one quotes it, and it may be a secret.
_Headers = dict[
    Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")], Annotated[str, Field(pattern=r"^[!-~]+( +[!-~]+)*$")]
]


class AttachedConfig(KubernetesAccess, BackendFactory):
    """Someone else's cluster, which Raygate never deletes."""

    type: Literal["attached"]
    url: str | None = Field(None, pattern=r"^https?://")
    """Its dashboard."""
    serve_url: str | None = Field(None, pattern=r"^https?://")
    """Its Serve proxy, if apps are to run on it. The token, headers and cookies are not sent there."""
    ray_cluster: ShortText | None = None
    """Or the name of its RayCluster, in `namespace`."""
    namespace: ShortText = "default"
    token_file: Path | None = None
    headers: _Headers = Field({}, repr=False)
    cookies: _Headers = Field({}, repr=False)
    ca_file: Path | None = None
    lost_after: Duration = 600
    """How long it may stay silent before its jobs are given up as lost."""

    sizes_clusters = False

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if bool(self.url) == bool(self.ray_cluster):
            raise ValueError("give either url or ray_cluster")
        if self.serve_url and not self.url:
            raise ValueError("serve_url goes with url; a ray_cluster's Serve proxy is found through its Service")
        return self

    def planner(self, request: ClusterRequest) -> Planner:
        return AttachedPlanner(request, self.ray_cluster)

    def build(self, context: BackendContext) -> Backend:
        from raygate.backends.attached.backend import AttachedBackend

        try:
            return AttachedBackend(self)
        except ModuleNotFoundError:
            raise missing_extra("kubernetes", "a back end on Kubernetes") from None
