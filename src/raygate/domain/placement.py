"""From what a job asks for to where it may run: its queue, its priority, and a cluster for each flavor."""

import re
from dataclasses import dataclass

from raygate.domain.backend_config import AttachedConfig, BackendConfig, KubeRayConfig, LocalConfig
from raygate.domain.clusters import ClusterSpec, NodeGroup
from raygate.domain.config import Config, Profile, Project
from raygate.domain.errors import Invalid, unknown
from raygate.domain.quantities import Resources, format_amount, format_resources, lacking
from raygate.domain.specs import JobSpec, WorkerGroup

_SMALLEST_POD = {"cpu": 1.0, "memory": 4.0 * 2**30}
# The fields of a job that decide its placement.
PLACEMENT_FIELDS = {
    "cpus",
    "memory",
    "gpus",
    "resources",
    "driver",
    "profile",
    "workers",
    "python",
    "image",
    "cluster",
}


@dataclass(frozen=True)
class Option:
    cluster: ClusterSpec
    charge: Resources


@dataclass(frozen=True)
class Placement:
    queue: str
    profile: str
    priority: int
    options: dict[str, Option]
    """By flavor, in the queue's order. Never empty."""


def find_project(config: Config, name: str) -> Project:
    if name not in config.projects:
        raise Invalid(unknown("project", name, config.projects))
    return config.projects[name]


def place(config: Config, spec: JobSpec, project: str, owner: str) -> Placement:
    """Place a job that `project` pays for and whose code is `owner`'s. Raises Invalid if it has nowhere to run."""
    settings = find_project(config, project)
    queue = spec.queue or settings.queues[0]
    if queue not in settings.queues:
        raise Invalid(unknown("queue", queue, settings.queues))
    priority = _priority(config, settings, spec)
    profile = _profile(config, settings, spec, queue)

    options, refusals = {}, []
    for flavor in _flavors(config, queue, profile):
        try:
            request = _Request(config, spec, project, owner, queue, priority, profile, flavor)
            options[flavor] = request.option()
        except Invalid as refusal:
            refusals.append(f"on flavor {flavor}, {refusal}")
    if not options:
        why = "; ".join(refusals) or f"profile {profile} is for none of the flavors of queue {queue}"
        raise Invalid(f"the job could never run: {why}")
    if spec.image:
        check_image(spec.image, find_project(config, owner))
    return Placement(queue, profile, priority, options)


def check_image(image: str, project: Project) -> None:
    repository = image.split("@")[0]
    if ":" in repository.rpartition("/")[2]:
        repository = repository.rpartition(":")[0]
    segments = repository.split("/")
    prefixes = [registry.rstrip("/").split("/") for registry in project.registries]
    if ".." in segments or not any(segments[: len(prefix)] == prefix for prefix in prefixes):
        allowed = ", ".join(project.registries) or "none; an operator can list some under `registries`"
        raise Invalid(f"the image {image!r} is not from one of the project's registries ({allowed})")


def _priority(config: Config, project: Project, spec: JobSpec) -> int:
    if isinstance(spec.priority, str) and spec.priority not in config.priority_classes:
        raise Invalid(unknown("priority class", spec.priority, config.priority_classes))
    priority = config.priority_classes[spec.priority] if isinstance(spec.priority, str) else spec.priority
    if project.max_priority is None or priority <= project.max_priority:
        return priority
    if "priority" not in spec.model_fields_set:
        return project.max_priority
    raise Invalid(f"priority {priority} is above the project's cap of {project.max_priority}")


def _priority_class(config: Config, priority: int) -> str | None:
    """The nearest at or below `priority`, or else the lowest. To Kueue, having none is a priority of 0."""
    classes = {0: None} | {value: name for name, value in config.priority_classes.items()}
    return classes[max((value for value in classes if value <= priority), default=min(classes))]


def _flavors(config: Config, queue: str, profile: str) -> list[str]:
    allowed = config.profiles[profile].flavors
    return [flavor for flavor in config.queues[queue].quota if not allowed or flavor in allowed]


def _backends_of(config: Config, project: str) -> set[str]:
    queues = find_project(config, project).queues
    return {config.flavors[flavor].backend for queue in queues for flavor in config.queues[queue].quota}


def _pythons(profile: Profile, backend: BackendConfig) -> list[str]:
    if isinstance(backend, LocalConfig):
        return [str(backend.python)]
    images = list(profile.images) if isinstance(backend, KubeRayConfig) else []
    return [*images, profile.python] if profile.python else images


def _profile(config: Config, project: Project, spec: JobSpec, queue: str) -> str:
    """The one that the job names, or else the project's first that suits its queue and its Python."""
    if spec.profile and spec.profile not in project.profiles:
        raise Invalid(unknown("profile", spec.profile, project.profiles))
    candidates = [spec.profile] if spec.profile else project.profiles
    if not spec.python:
        return next((name for name in candidates if _flavors(config, queue, name)), candidates[0])
    offered: dict[str, str] = {}
    for name in candidates:
        for flavor in _flavors(config, queue, name):
            for version in _pythons(config.profiles[name], config.backends[config.flavors[flavor].backend]):
                offered.setdefault(version, name)
    if spec.python not in offered:
        known = ", ".join(sorted(offered)) or "none names a version"
        raise Invalid(f"no profile of queue {queue} has Python {spec.python} (there is: {known})")
    return offered[spec.python]


@dataclass
class _Request:
    """One job on one flavor."""

    config: Config
    spec: JobSpec
    project: str
    owner: str
    queue: str
    priority: int
    profile_name: str
    flavor: str

    def __post_init__(self) -> None:
        self.profile = self.config.profiles[self.profile_name]
        self.backend_name = self.config.flavors[self.flavor].backend
        self.backend = self.config.backends[self.backend_name]
        asked = self.spec.cluster
        # A job that shapes its cluster pays for all of it.
        self.shaped = any(part is not None for part in (self.spec.workers, asked.head, asked.workers))
        self.shared = isinstance(self.backend, AttachedConfig) or (self.profile.shared and not self.shaped)

    def option(self) -> Option:
        self._check_backend()
        cluster = ClusterSpec(
            project=self.owner,
            guest=None if self.owner == self.project else self.project,
            backend=self.backend_name,
            flavor=self.flavor,
            profile=self.profile_name,
            shared=self.shared,
            idle_timeout=self.profile.idle_timeout,
        )
        if not isinstance(self.backend, AttachedConfig):
            cluster = cluster.model_copy(update=self._nodes() | self._platform())
            if self.shared and isinstance(self.backend, LocalConfig):
                cluster = self._with_booked_gpus(cluster)
            self._check_room(cluster)
        return Option(cluster, self.spec.request() if self.shared else cluster.largest())

    def _check_backend(self) -> None:
        backend, wanted = self.backend, self.spec.cluster.name
        names = (self.backend_name, backend.ray_cluster) if isinstance(backend, AttachedConfig) else ()
        if wanted and wanted not in names:
            raise Invalid(f"there is no attached cluster named {wanted!r}")
        if self.shaped and isinstance(backend, AttachedConfig):
            raise Invalid("the cluster is attached, so a job cannot choose its nodes")
        if isinstance(backend, AttachedConfig) and self.backend_name not in _backends_of(self.config, self.owner):
            raise Invalid(f"the cluster is attached and project {self.owner} does not use it, so its code stays off it")
        if self.spec.image and not isinstance(backend, KubeRayConfig):
            remedy = "leave it out, or give --image ''"
            raise Invalid(f"clusters are {backend.type} and cannot run the image {self.spec.image!r}; {remedy}")
        if self.spec.python and self.spec.python not in _pythons(self.profile, backend):
            raise Invalid(f"there is no Python {self.spec.python}")

    def _nodes(self) -> dict[str, object]:
        asked, profile = self.spec.cluster, self.profile
        groups = profile.workers if asked.workers is None else asked.workers
        autoscaling = profile.autoscaling if asked.autoscaling is None or not self.shaped else asked.autoscaling
        workers = [self._group(group, autoscaling) for group in groups]
        if (count := self.spec.workers) is not None:
            first = workers[0] if workers else self._group(WorkerGroup(), autoscaling)
            fewest = min(first.min_replicas, count) if autoscaling else count
            sized = {"replicas": fewest, "min_replicas": fewest, "max_replicas": count}
            workers[:1] = [first.model_copy(update=sized)]
        if len({group.name for group in workers}) < len(workers):
            raise Invalid("two worker groups have the same name")
        if self.shaped:
            self._check_caps(workers)
        return {"head": self._head(workers), "workers": workers, "autoscaling": autoscaling}

    def _smallest_node(self) -> Resources:
        return _SMALLEST_POD if isinstance(self.backend, KubeRayConfig) else {"cpu": 1.0}

    def _group(self, group: WorkerGroup, autoscaling: bool) -> NodeGroup:
        return NodeGroup(
            name=group.name,
            resources=self._smallest_node() | group.amounts(),
            replicas=group.replicas,
            min_replicas=group.fewest if autoscaling else group.replicas,
            max_replicas=group.most if autoscaling else group.replicas,
        )

    def _head(self, workers: list[NodeGroup]) -> Resources:
        """What is not set comes from the machine for a shared local head, and from the job for a dedicated one."""
        head = self.spec.cluster.head or self.profile.head
        default = dict(self._smallest_node())
        if not self.shared:
            need = self.spec.driver.amounts() if workers else self.spec.request()
            grown = {name: amount for name, amount in need.items() if amount > default.get(name, 0)}
            if not any(not lacking(need, group.resources) for group in workers):
                self._check_node({name: grown[name] for name in grown.keys() - head.amounts().keys()})
                default |= grown
        elif isinstance(self.backend, LocalConfig) and not workers:
            default = self.backend.amounts()
            default.pop("gpu", None)
        return default | head.amounts()

    def _with_booked_gpus(self, cluster: ClusterSpec) -> ClusterSpec:
        """A shared local cluster has no GPUs. A job that books some gets one like it to itself, with just those."""
        booked, profile = self.spec.request().get("gpu"), self.profile
        if booked and any(node.gpu is not None for node in (profile.head, *profile.workers)):
            _require({"gpu": booked}, cluster.largest(), f"a cluster of profile {self.profile_name} has")
        workers = [group.model_copy(update={"resources": _without_gpus(group.resources)}) for group in cluster.workers]
        head = _without_gpus(cluster.head) | ({"gpu": booked} if booked else {})
        return cluster.model_copy(update={"head": head, "workers": workers, "shared": not booked})

    def _check_caps(self, workers: list[NodeGroup]) -> None:
        count = sum(group.max_replicas for group in workers)
        if count > self.profile.max_workers:
            raise Invalid(f"it asks for {count} workers and the profile allows {self.profile.max_workers}")
        for node in (self.spec.cluster.head, *(self.spec.cluster.workers or ())):
            if node:
                self._check_node(node.amounts())

    def _check_node(self, node: Resources) -> None:
        cap = self.profile.max_node
        if isinstance(self.backend, KubeRayConfig):
            self._check_resource_names(node, self.backend)
        caps = cap.amounts() | ({"gpu": 0.0} if cap.gpu == 0 else {})
        _require({name: node[name] for name in node if name in caps}, caps, "the profile allows a node")

    def _check_resource_names(self, node: Resources, backend: KubeRayConfig) -> None:
        """An extended resource is a device, so a job gets only those that its profile names."""
        profile = self.profile
        offered = {name for known in (profile.head, profile.max_node, *profile.workers) for name in known.resources}
        for name in node:
            if name == backend.gpu_resource:
                raise Invalid(f"ask for {name} as gpu")
            if "/" in name and name not in offered:
                raise Invalid(f"profile {self.profile_name} does not offer the extended resource {name!r}")
            if not re.fullmatch(r"[\w.:/-]+", name, re.ASCII):  # It reaches a shell line in the pod.
                raise Invalid(f"the resource {name!r} may have only letters, digits and _ . : / - in its name")

    def _platform(self) -> dict[str, object]:
        owner = self.config.projects[self.owner]
        if isinstance(self.backend, LocalConfig):
            return {"run_as": owner.run_as}
        profile, flavor = self.profile, self.config.flavors[self.flavor]
        default_image = profile.image or next(iter(profile.images.values()), None)
        image = self.spec.image or profile.images.get(self.spec.python or "") or default_image
        if not image:
            raise Invalid(f"profile {self.profile_name} names no image")
        return {
            "image": image,
            "namespace": owner.namespace,
            "queue": self.queue,
            "priority_class": None if self.shared else _priority_class(self.config, self.priority),
            "node_labels": flavor.node_labels,
            "tolerations": flavor.tolerations,
            "kubernetes": profile.kubernetes,
        }

    def _check_room(self, cluster: ClusterSpec) -> None:
        whole = cluster.largest()
        nodes = cluster.node_sizes()
        if isinstance(self.backend, LocalConfig):
            nodes = [whole]  # A local cluster is one node with the resources of all.
            machine = self.backend.amounts()
            _require({name: whole[name] for name in ("gpu", "memory") if name in whole}, machine, "the machine has")
            if not self.shared and not cluster.workers:
                _require({"cpu": self.spec.request()["cpu"]}, machine, "the machine has")
            whole = nodes[0] = {"memory": machine["memory"]} | whole
        driver = self.spec.driver.amounts()
        if all(lacking(driver, node) for node in nodes):
            closest = min(nodes, key=lambda node: len(lacking(driver, node)))
            _require(driver, closest, "the largest node has")
        _require(self.spec.amounts(), whole, f"a cluster of profile {self.profile_name} has")


def _without_gpus(resources: Resources) -> Resources:
    return {name: amount for name, amount in resources.items() if name != "gpu"}


def _require(wanted: Resources, offered: Resources, offerer: str) -> None:
    if short := lacking(wanted, offered):
        has = ", ".join(format_amount(name, offered.get(name, 0)) for name in short)
        raise Invalid(f"it needs {format_resources({name: wanted[name] for name in short})} and {offerer} {has}")
