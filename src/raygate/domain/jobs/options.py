"""What a field of `JobSpec` declares about itself, beyond its type: where users can set it, and what it affects."""

from dataclasses import dataclass
from typing import Literal

Scope = Literal["run", "default", "work", "code"]


@dataclass(frozen=True, kw_only=True)
class JobOption:
    """Marks a field of `JobSpec` as an option. Its flag is in `cli/jobs/job_flags.py`.

    scope: Who sets it, besides `raygate run`. `run`: whoever runs a program. `default`: the program, and whoever runs
        it may override that. `work`: the program alone. `code`: as `work`, and also each app of `app deploy`.
    metadata_example: If given, Ray's clients can set it as `raygate.NAME` in metadata, and the manual shows this value.
    placement: It can change the job's cluster or charge, so jobs that differ in it wait in separate lanes.
    guests_see: It is shown to a project that runs another project's program.
    hosting: It can also be set for the cluster of a project's Serve apps.
    """

    scope: Scope = "work"
    metadata_example: str | None = None
    placement: bool = False
    guests_see: bool = False
    hosting: bool = False
