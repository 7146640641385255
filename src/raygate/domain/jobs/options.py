"""What a field of `JobSpec` declares about itself, beyond its type: where users can set it, and what it affects."""

from dataclasses import dataclass
from typing import Literal, Protocol

Scope = Literal["run", "default", "work", "code"]


class JobHandle(Protocol):
    """What stands for a job where the SDK takes its id."""

    @property
    def id(self) -> str: ...


@dataclass(frozen=True)
class Flag:
    """A command-line flag that sets an option."""

    name: str
    metavar: str | None
    help: str
    takes: Literal["text", "count", "list", "pairs", "json", "rows"] = "text"
    """`list` and `pairs` are repeatable, and `pairs` is written KEY=VALUE. `rows` is a CSV or JSON Lines file."""
    choices: tuple[str, ...] = ()
    key: str | None = None
    """If the option is a mapping: the one key of it that the flag sets."""
    app_help: str | None = None
    """The help on `app deploy`, where that differs."""


class JobOption:
    """Goes in the annotation of a field of `JobSpec`. After a change, `make docs` rewrites the SDK's and CLI's side.

    keyword_type: The type of the SDK's keyword, as Python source.
    scope: Who sets it, besides `raygate run`. `run`: whoever runs a program. `default`: the program, and whoever runs
        it may override that. `work`: the program alone. `code`: as `work`, and also each app of `app deploy`.
    metadata_example: If given, Ray's clients can set it as `raygate.NAME` in metadata, and the manual shows this value.
    placement: It can change the job's cluster or charge, so jobs that differ in it wait in separate lanes.
    guests_see: It is shown to a project that runs another project's program.
    hosting: It can also be set for the cluster of a project's Serve apps.
    """

    def __init__(
        self,
        keyword_type: str,
        *flags: Flag,
        scope: Scope = "work",
        metadata_example: str | None = None,
        placement: bool = False,
        guests_see: bool = False,
        hosting: bool = False,
    ) -> None:
        self.keyword_type = keyword_type
        self.flags = flags
        self.scope = scope
        self.metadata_example = metadata_example
        self.placement = placement
        self.guests_see = guests_see
        self.hosting = hosting
