"""The `backends` section of the configuration. Each type of back end registers the model of its own entry."""

import functools
import operator
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, GetPydanticSchema, TypeAdapter
from pydantic_core import core_schema

from raygate.domain.model import Duration, Model, ShortText
from raygate.domain.quantities import Resources

if TYPE_CHECKING:
    from raygate.domain.capacity.planning import ClusterRequest, Planner
    from raygate.domain.config import Config, Profile


@dataclass(frozen=True)
class Machine:
    """What the gateway's own machine offers to local clusters."""

    cpu: float
    memory: int
    gpus: tuple[str, ...]
    python: str
    embedded: bool = False
    """The gateway is the embedded one, which a person runs for themselves."""


class BackendConfig(Model):
    """One entry of `backends`, and all that the domain may ask of a back end. No method does I/O."""

    type: str
    """A subclass narrows it to the one word that selects it."""
    lost_after: Duration = 120
    """How long a cluster may stay silent before it is ended and its jobs are lost."""

    sizes_clusters: ClassVar[bool] = True
    """Whether a job may choose its cluster's nodes, and so have a cluster to itself."""
    on_gateway_machine: ClassVar[bool] = False
    """Whether its jobs run on the gateway's machine, as their project's OS user."""

    @abstractmethod
    def planner(self, request: "ClusterRequest") -> "Planner":
        """The planner that says which cluster the request would get on this back end."""

    def with_defaults(self, machine: Machine) -> Self:
        """This entry with whatever it leaves to the gateway's machine filled in."""
        return self

    def problem_in(self, config: "Config", name: str) -> str | None:
        """Return why the rest of the configuration does not suit this entry, if it does not."""
        return None

    def serves(self, config: "Config", project: str) -> bool:
        """Return whether the project's jobs may run on it, if a queue leads them there."""
        return True

    def capacity(self) -> Resources:
        """All that it can give out, which is the default queue's quota. Empty if that is unknown."""
        return {}

    def pythons(self, profile: "Profile") -> list[str]:
        """The Python versions that a job of this profile may ask for."""
        return [profile.python] if profile.python else []


_registered: list[type[BackendConfig]] = []


def register_backends(*models: type[BackendConfig]) -> None:
    """From now on the configuration accepts these models under `backends`, and its schema shows them."""
    _registered.extend(model for model in models if model not in _registered)
    _any_registered.cache_clear()


@functools.cache
def _any_registered() -> TypeAdapter[BackendConfig]:
    union: Any = Annotated[functools.reduce(operator.or_, _registered), Field(discriminator="type")]
    return TypeAdapter(union)


# The models are looked up at each use, since Config is defined before any back end has registered.
RegisteredBackend = Annotated[
    BackendConfig,
    GetPydanticSchema(
        lambda _type, _handler: core_schema.no_info_plain_validator_function(
            lambda entry: _any_registered().validate_python(entry)
        ),
        lambda _schema, handler: handler(_any_registered().core_schema),
    ),
]


class KubernetesProfile(Model):
    """The parts of a profile that only Kubernetes has."""

    image_pull_secrets: list[ShortText] = []
    service_account: ShortText | None = None
    jobs_may_change_clusters: bool = False
    """Allow autoscaling with a `service_account`, which lets jobs change any RayCluster in their namespace."""
    volumes: list[dict[str, Any]] = []
    volume_mounts: list[dict[str, Any]] = []
    cache_claim: ShortText | None = None
    """A PersistentVolumeClaim in each project's namespace, which keeps pip's and uv's downloads across clusters."""
    tls: bool = False
    """Encrypt the traffic between Ray's nodes."""
    tls_issuer: Annotated[ShortText, Field(pattern=r"^(Cluster)?Issuer/[a-z0-9.-]+$")] | None = None
    """Encrypt it with certificates from cert-manager's Issuer/NAME or ClusterIssuer/NAME."""
    restricted: bool | None = None
    """Make pods that meet Pod Security's `restricted`; by default where the namespace's label enforces it."""
    metrics_namespace: ShortText | None = None
    """The namespace whose pods, such as Prometheus, may read Ray's metrics without a token."""
    head_on_gpu_nodes: bool = False
    """Keep a head that needs no GPU on its flavor's nodes, for where there are no others."""
    pod_template: dict[str, Any] = {}
    """Merged over the pod template that Raygate builds."""

    @property
    def encrypts(self) -> bool:
        return self.tls or self.tls_issuer is not None

    def check_may_autoscale(self) -> None:
        """Raise ValueError if jobs would get the autoscaler's role, which KubeRay binds to the head's account."""
        pod = self.pod_template.get("spec") or {}
        if pod.get("automountServiceAccountToken", self.service_account) and not self.jobs_may_change_clusters:
            raise ValueError(
                "its jobs have their service account's token, so with autoscaling they could change any RayCluster "
                "in their namespace; to accept that, add `jobs_may_change_clusters: true` to the profile's kubernetes"
            )
