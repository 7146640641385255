"""The settings of an `attached` back end."""

from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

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

_CLIENT_PORT, _DASHBOARD_PORT = 10001, 8265


def _leads_to_a_dashboard(url: str) -> str:
    """With a client port of its own choice, a head may share its machine, where 8265 may be another cluster's."""
    if url.startswith(("http://", "https://")):
        return url
    parts = urlsplit(url)
    if parts.scheme == "ray" and parts.hostname and parts.port in (None, _CLIENT_PORT) and "@" not in url:
        return url
    raise ValueError(
        f"give the address of the cluster's dashboard, such as http://HOST:{_DASHBOARD_PORT}; it cannot be found from "
        "this one. `ray start --head` prints it, and so does `ray.init(ADDRESS).dashboard_url`"
    )


class AttachedConfig(KubernetesAccess, BackendFactory):
    """Someone else's cluster, which Raygate never deletes."""

    type: Literal["attached"]
    url: Annotated[str, AfterValidator(_leads_to_a_dashboard)] | None = None
    """Its dashboard. ray://HOST:10001 stands for http://HOST:8265."""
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

    @property
    def dashboard_url(self) -> str | None:
        if not (self.url and self.url.startswith("ray://")):
            return self.url
        host = urlsplit(self.url).hostname or ""
        return f"http://{f'[{host}]' if ':' in host else host}:{_DASHBOARD_PORT}"

    def planner(self, request: ClusterRequest) -> Planner:
        return AttachedPlanner(request, self.ray_cluster)

    def build(self, context: BackendContext) -> Backend:
        from raygate.backends.attached.backend import AttachedBackend

        try:
            return AttachedBackend(self)
        except ModuleNotFoundError:
            raise missing_extra("kubernetes", "a back end on Kubernetes") from None
