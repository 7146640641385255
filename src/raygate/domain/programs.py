"""Programs: what publishing and running one take, and a version as it is recorded."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from raygate.domain.jobs.specs import Indices, JobId, JobIds, JobSpec, JsonObject, PriorityOrClass, Rows
from raygate.domain.model import Count, Duration, Model, ShortText, Text
from raygate.domain.notices.subscriptions import JobSubscriptions


class Publication(Model):
    """A new version of a program."""

    description: Annotated[Text, Field(max_length=10_000)] = ""
    arguments_schema: JsonObject | None = None
    """A JSON Schema that the arguments of every run must meet."""
    spec: JobSpec | None = None
    """What a run does, and the defaults for its options."""
    from_job: JobId | None = None
    """A past job, whose spec and code to take in place of `spec`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.spec is None) == (self.from_job is None):
            raise ValueError("give either spec or from_job")
        return self


class ProgramRun(Model):
    """What is left out comes from the program."""

    arguments: JsonObject = {}
    array: Indices | None = None
    each: Rows | None = None
    after: JobIds = []
    after_any: JobIds = []
    after_failure: JobIds = []
    id: JobId | None = None
    queue: ShortText | None = None
    profile: ShortText | None = None
    priority: PriorityOrClass | None = None
    retries: Count | None = None
    timeout: Duration | None = Field(None, gt=0)
    metadata: dict[Text, Text] = {}
    notify: JobSubscriptions = []


@dataclass(frozen=True)
class ProgramName:
    project: str
    name: str
    version: int | None = None
    """None for the latest."""

    def __str__(self) -> str:
        return f"{self.project}/{self.name}" + (f"@{self.version}" if self.version else "")

    @classmethod
    def parse(cls, full_name: str) -> Self:
        """The reverse of `str`, for a name with a version."""
        project, name, version = re.split("[/@]", full_name)
        return cls(project, name, int(version))


@dataclass(frozen=True, kw_only=True)
class Program:
    project: str
    name: str
    version: int
    description: str
    arguments_schema: dict[str, Any] | None
    submitted: dict[str, Any]
    sealed: str | None
    packages: dict[str, str]
    """These three are as in a job."""
    request_key: str | None
    created_by: str
    created_at: float

    @property
    def full_name(self) -> str:
        return str(ProgramName(self.project, self.name, self.version))
