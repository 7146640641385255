"""The `backends` section of the configuration: where clusters come from."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raygate.domain.model import (
    Bytes,
    Duration,
    EnvName,
    Model,
    Quantity,
    ResourceAmounts,
    ShortText,
    Text,
    named_resources,
)
from raygate.domain.quantities import Resources

_AsText = BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)
# Checked here, because an HTTP client that refuses one quotes it, and it may be a secret.
_Headers = dict[
    Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")], Annotated[str, Field(pattern=r"^[!-~]+( +[!-~]+)*$")]
]


class LocalConfig(Model):
    """Clusters as processes on the gateway's machine."""

    type: Literal["local"]
    cpu: Quantity | None = None
    """The machine's by default, as are `memory` and `gpus`."""
    memory: Bytes | None = None
    gpus: list[Annotated[ShortText, _AsText]] | None = None
    """The indexes that it may hand out."""
    resources: ResourceAmounts = {}
    python: ShortText | None = None
    """The version that jobs may name; that of the gateway by default."""
    env: dict[EnvName, Text] = {}
    """Set for Ray's processes, which inherit nothing else from the gateway."""
    lost_after: Duration = 120
    """How long a cluster may stay silent before it is ended and its jobs are lost."""

    def sized(self, cpu: float, memory: int, gpus: tuple[str, ...], python: str) -> "LocalConfig":
        machine = {"cpu": cpu, "memory": memory, "gpus": list(gpus), "python": python}
        return self.model_copy(update={key: value for key, value in machine.items() if getattr(self, key) is None})

    def amounts(self) -> Resources:
        return named_resources(self.cpu, self.memory, len(self.gpus or ()), self.resources)


class KubernetesAccess(Model):
    kubeconfig: Path | None = None
    """Without one, the gateway uses the service account of its own pod."""
    context: ShortText | None = None


class KubeRayConfig(KubernetesAccess):
    """Clusters as RayCluster objects."""

    type: Literal["kuberay"]
    gpu_resource: ShortText = "nvidia.com/gpu"
    lost_after: Duration = 120
    """How long a cluster may stay silent before it is deleted and its jobs are lost."""


class AttachedConfig(KubernetesAccess):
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

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if bool(self.url) == bool(self.ray_cluster):
            raise ValueError("give either url or ray_cluster")
        if self.serve_url and not self.url:
            raise ValueError("serve_url goes with url; a ray_cluster's Serve proxy is found through its Service")
        return self


BackendConfig = Annotated[LocalConfig | KubeRayConfig | AttachedConfig, Field(discriminator="type")]


class KubernetesProfile(Model):
    """The parts of a profile that only Kubernetes has."""

    image_pull_secrets: list[ShortText] = []
    service_account: ShortText | None = None
    volumes: list[dict[str, Any]] = []
    volume_mounts: list[dict[str, Any]] = []
    cache_claim: ShortText | None = None
    """A PersistentVolumeClaim in each project's namespace, which keeps pip's and uv's downloads across clusters."""
    tls: bool = False
    """Encrypt the traffic between Ray's nodes."""
    pod_template: dict[str, Any] = {}
    """Merged over the pod template that Raygate builds."""
