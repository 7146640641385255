"""The ways to change an existing job's spec: an update, or the overrides of a rerun."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, StrictBool, model_validator

from raygate.domain.environments.packages import GIT_COMMIT
from raygate.domain.groups.pipelines import layered
from raygate.domain.jobs.specs import JobSpec, PriorityOrClass
from raygate.domain.model import Bytes, Duration, Model, Quantity, ShortText
from raygate.domain.quantities import format_bytes, format_duration

REQUESTS = ("cpus", "memory", "gpus")


class JobUpdate(Model):
    """What is left out stays as it is. Once a job has been admitted, only its `timeout` can change."""

    priority: PriorityOrClass | None = None
    queue: ShortText | None = None
    cpus: Quantity | None = None
    memory: Bytes | None = None
    gpus: Quantity | None = None
    timeout: Duration | None = Field(None, gt=0)
    hold: StrictBool | None = None
    """True keeps a waiting job from starting, and false releases it."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError(f"give something to change: {', '.join(type(self).model_fields)}")
        return self

    def of_spec(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True, exclude={"hold"})

    def describe(self) -> str:
        """Describe the update for its event, as in "set priority to 5, and held it"."""
        shown = self.of_spec() | {name: f"{amount:g}" for name in ("cpus", "gpus") if (amount := getattr(self, name))}
        shown |= {"memory": format_bytes(self.memory)} if self.memory else {}
        shown |= {"timeout": format_duration(self.timeout)} if self.timeout else {}
        settings = ["set " + ", ".join(f"{name} to {value}" for name, value in shown.items())] if shown else []
        return ", and ".join(settings + {True: ["held it"], False: ["released it"], None: []}[self.hold])


def with_overrides(spec: JobSpec, overrides: Mapping[str, Any]) -> JobSpec:
    """Lay overrides over a spec, as a step's keys are laid over a pipeline's defaults. Raises Invalid."""
    base = spec.model_dump(mode="json", exclude_unset=True)
    if isinstance(env := overrides.get("runtime_env"), dict) and "working_dir" in env:
        base.get("runtime_env", {}).pop(GIT_COMMIT, None)
    return JobSpec.parse(layered(base, overrides))
