"""A job as a user asks for it: the body of a submit, and the content of a job file."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from raygate.domain.model import (
    Bytes,
    Count,
    Duration,
    EnvName,
    Model,
    Name,
    Priority,
    Quantity,
    ResourceAmounts,
    ShortText,
    Text,
    named_resources,
)
from raygate.domain.names import check_job_id
from raygate.domain.quantities import Resources
from raygate.domain.runtime_env import check_json, check_runtime_env


def _storable(value: dict[str, Any]) -> dict[str, Any]:
    check_json(value)
    return value


def _number_in_text(priority: object) -> object:
    is_number = isinstance(priority, str) and priority.strip().removeprefix("-").isdecimal()
    return int(str(priority)[:20]) if is_number else priority


JobId = Annotated[str, AfterValidator(check_job_id)]
JsonObject = Annotated[dict[str, Any], AfterValidator(_storable)]
PriorityOrClass = Annotated[Priority | ShortText, BeforeValidator(_number_in_text)]
_LONGEST_COMMAND = 100_000  # It is one argument to a shell, and Linux stops those at 128Ki.


class Node(Model):
    """The size of one node."""

    cpu: Quantity | None = None
    memory: Bytes | None = None
    gpu: Quantity | None = None
    resources: ResourceAmounts = {}
    """Custom Ray resources. On Kubernetes, a name with a slash is an extended resource."""

    def amounts(self) -> Resources:
        return named_resources(self.cpu, self.memory, self.gpu, self.resources)


class WorkerGroup(Node):
    name: Name = "workers"
    replicas: Count = 1
    min_replicas: Count | None = None
    """With autoscaling; `replicas` by default."""
    max_replicas: Count | None = None
    """With autoscaling; `replicas` by default."""

    @model_validator(mode="after")
    def _replicas_in_range(self) -> Self:
        if self.name == "head":
            raise ValueError("a worker group may not be named 'head'")
        if not self.fewest <= self.replicas <= self.most:
            raise ValueError(f"replicas ({self.replicas}) must lie between {self.fewest} and {self.most}")
        return self

    @property
    def fewest(self) -> int:
        return self.replicas if self.min_replicas is None else self.min_replicas

    @property
    def most(self) -> int:
        return self.replicas if self.max_replicas is None else self.max_replicas


class ClusterRequest(Model):
    """An existing cluster by name, or a dedicated one of this shape within the profile's caps."""

    name: ShortText | None = None
    """An attached back end, or the RayCluster that it points to."""
    head: Node | None = None
    workers: list[WorkerGroup] | None = Field(None, max_length=20)
    autoscaling: bool | None = None


class Needs(Model):
    cpus: Quantity | None = None
    memory: Bytes | None = None
    gpus: Quantity | None = None
    resources: ResourceAmounts = {}
    """Custom resources."""

    def amounts(self) -> Resources:
        return named_resources(self.cpus, self.memory, self.gpus, self.resources)


class Driver(Needs):
    """What Ray reserves for the command itself, apart from its tasks: Ray's entrypoint resources."""

    label_selector: dict[ShortText, ShortText] = {}

    @model_validator(mode="after")
    def _whole_gpus(self) -> Self:
        if self.gpus and self.gpus > 1 and not self.gpus.is_integer():
            raise ValueError("above 1, Ray reserves only whole GPUs")
        return self


class JobSpec(Needs):
    """A job. `cpus`, `memory`, `gpus` and `resources` are what it books from its queue's quota."""

    command: Text
    """Run by a shell. `module:callable` is called with the arguments, and what it returns is the job's result."""
    arguments: JsonObject = {}
    """For `raygate_job.arguments()`."""
    id: JobId | None = None
    """Unique in the project; made up by default."""
    runtime_env: Annotated[dict[str, Any], AfterValidator(check_runtime_env)] = {}
    """As in Ray: working_dir, py_modules, pip, uv, env_vars and the rest."""
    metadata: dict[Text, Text] = {}
    secrets: list[EnvName] = Field([], max_length=100)
    """The project's secrets to set as environment variables."""
    queue: ShortText | None = None
    """The project's first by default, as is `profile`."""
    profile: ShortText | None = None
    priority: PriorityOrClass = 0
    """A number or a priority class. Higher goes first."""
    retries: Count = 0
    """How many more attempts it gets after a failure of a kind in `retry_on`. A preemption spends none."""
    retry_on: list[Literal["exit", "cluster_lost"]] = ["exit", "cluster_lost"]
    timeout: Duration | None = Field(None, gt=0)
    """How long each attempt may run."""
    start_timeout: Duration | None = Field(None, gt=0)
    """How long an admitted attempt may take to start running; the profile's by default."""
    driver: Driver = Driver()
    workers: Count | None = None
    """Asks for a dedicated cluster with this many nodes in the profile's first worker group."""
    python: ShortText | None = None
    """A Python version, such as 3.12."""
    image: ShortText | None = None
    """A container image from one of the project's registries."""
    cluster: ClusterRequest = ClusterRequest()

    @field_validator("command")
    @classmethod
    def _runnable(cls, command: str) -> str:
        if not command.strip():
            raise ValueError("it is empty; give a command to run")
        if len(command.encode()) > _LONGEST_COMMAND:
            raise ValueError(f"it is longer than {_LONGEST_COMMAND} bytes; put it in a script")
        return command

    def request(self) -> Resources:
        """What the job books on a shared cluster: never less than its driver holds, and 1 CPU if it names none."""
        asked, driver = self.amounts(), self.driver.amounts()
        request = {name: max(asked.get(name, 0), driver.get(name, 0)) for name in asked | driver}
        return {"cpu": 1.0} | request

    @property
    def env_vars(self) -> dict[str, str]:
        return dict(self.runtime_env.get("env_vars", {}))

    def with_env_vars(self, variables: dict[str, str]) -> "JobSpec":
        if not variables:
            return self
        return self.model_copy(update={"runtime_env": self.runtime_env | {"env_vars": variables}})
