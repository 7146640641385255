"""The calls for programs: jobs that are published once, and run by others with arguments."""

import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar, Unpack

from raygate.domain.jobs.views import JobInfo
from raygate.domain.views import ProgramInfo
from raygate.sdk.errors import Invalid
from raygate.sdk.http.blocking import call, stream
from raygate.sdk.http.transport import Transport, idempotency_header, new_job, route
from raygate.sdk.job import JobCalls
from raygate.sdk.options import JobOptions, RunOptions, job_spec, plain, plain_options

J = TypeVar("J", bound=JobCalls)


class ProgramCalls(Generic[J]):
    _transport: Transport
    _job_type: type[J]

    @call
    async def push_program(
        self,
        name: str,
        command: str | Sequence[str] | None = None,
        *,
        from_job: str | None = None,
        description: str = "",
        arguments_schema: Mapping[str, Any] | None = None,
        progress: Callable[[str, int, int], None] | None = None,
        **options: Unpack[JobOptions],
    ) -> ProgramInfo:
        """Publish a program's next version: a command with the options of `submit`, or a copy of `from_job`."""
        from raygate.sdk.packaging.uploads import upload_runtime_env

        path = route("programs", _own(name), "versions")
        if bool(command) == bool(from_job) or (from_job and options):
            raise Invalid("give a command with its options, or from_job alone")
        body: dict[str, Any] = {"description": description, "arguments_schema": plain(arguments_schema)}
        if command:
            body["spec"] = spec = job_spec(command, options)
            spec["runtime_env"] = await upload_runtime_env(self._transport, spec["runtime_env"], progress)
        else:
            body["from_job"] = from_job
        return await self._transport.ask(ProgramInfo, "POST", path, json=body, headers=idempotency_header())

    @stream
    async def programs(self, *, limit: int | None = None) -> AsyncIterator[ProgramInfo]:
        """Yield the latest version of each program that the project owns or that is shared with it."""
        async for info in self._transport.pages(ProgramInfo, route("programs"), limit):
            yield info

    @call
    async def program(self, program: str) -> ProgramInfo:
        """Describe the program named by [PROJECT/]NAME[@VERSION]."""
        name, which = _parse(program)
        return await self._transport.ask(ProgramInfo, "GET", route("programs", name), params=which)

    @stream
    async def program_versions(self, program: str, *, limit: int | None = None) -> AsyncIterator[ProgramInfo]:
        """Yield every version of the program [PROJECT/]NAME, newest first."""
        name, which = _parse(program)
        async for info in self._transport.pages(
            ProgramInfo, route("programs", name, "versions"), limit, owner=which["owner"]
        ):
            yield info

    @call
    async def run_program(
        self, program: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[RunOptions]
    ) -> J:
        """Queue a job that runs the program [PROJECT/]NAME[@VERSION]. The arguments must pass its schema."""
        name, which = _parse(program)
        body, path = plain_options({"arguments": arguments, **options}), route("programs", name, "runs")
        info = await self._transport.ask(
            JobInfo, "POST", path, params=which, json=self._transport.with_metadata(body), headers=new_job()
        )
        return self._job_type(self._transport, info)

    @call
    async def share_program(self, name: str, project: str) -> None:
        """Let another project run every version of a program, without showing it the code, environment or secrets."""
        await self._transport.send("PUT", route("programs", _own(name), "shares", project))

    @call
    async def unshare_program(self, name: str, project: str) -> None:
        """Stop sharing a program with another project."""
        await self._transport.send("DELETE", route("programs", _own(name), "shares", project))

    @call
    async def delete_program(self, name: str) -> None:
        """Remove a program, with all its versions."""
        await self._transport.send("DELETE", route("programs", _own(name)))


def _parse(program: str) -> tuple[str, dict[str, str | None]]:
    """Split [PROJECT/]NAME[@VERSION] into the name, and the query parameters for its owner and version."""
    match = re.fullmatch(r"(?:([^/@]+)/)?([^/@]+)(?:@([0-9]{1,9}))?", program)
    if not match:
        raise Invalid(f"{program[:100]!r} does not name a program; write NAME, NAME@3 or PROJECT/NAME@3")
    return match[2], {"owner": match[1], "version": match[3]}


def _own(name: str) -> str:
    """Return a program's bare name. Raises Invalid if it includes a project or a version."""
    if "/" in name or "@" in name:
        raise Invalid(
            f"{name[:100]!r} names a project or a version; this acts on a whole program of your own project, "
            "so give its name alone"
        )
    return name
