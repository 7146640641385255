"""The calls for schedules: jobs that the gateway submits at set times."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Generic, Literal, Unpack

from raygate.domain.jobs.views import JobInfo
from raygate.domain.schedules.views import ScheduleInfo, TickInfo
from raygate.sdk.calls.programs import J
from raygate.sdk.http.blocking import call, stream
from raygate.sdk.http.transport import Transport, new_job, route
from raygate.sdk.options import JobOptions, job_spec


class ScheduleCalls(Generic[J]):
    _transport: Transport
    _job_type: type[J]

    @call
    async def set_schedule(
        self,
        name: str,
        command: str | Sequence[str] | None = None,
        *,
        cron: str,
        timezone: str = "UTC",
        overlap: Literal["skip", "queue", "replace"] = "skip",
        paused: bool | None = None,
        progress: Callable[[str, int, int], None] | None = None,
        **options: Unpack[JobOptions],
    ) -> ScheduleInfo:
        """Create or replace a schedule. Its job takes the options of `submit`, and its files are uploaded now, once.

        `overlap` says what happens when the schedule is due and its last job has not ended. A paused schedule stays
        paused unless `paused` is False.
        """
        from raygate.sdk.calls.submitting import upload_job

        path, spec = route("schedules", name), job_spec(command, options)
        spec = self._transport.with_metadata(await upload_job(self._transport, spec, progress))
        body = {"cron": cron, "timezone": timezone, "overlap": overlap, "paused": paused, "job": spec}
        return await self._transport.ask(ScheduleInfo, "PUT", path, json=body)

    @stream
    async def schedules(self, *, limit: int | None = None) -> AsyncIterator[ScheduleInfo]:
        """Yield the project's schedules, in order of name."""
        async for info in self._transport.pages(ScheduleInfo, route("schedules"), limit):
            yield info

    @call
    async def schedule(self, name: str) -> ScheduleInfo:
        """Return the schedule with this name. Raises NotFound if there is none."""
        return await self._transport.ask(ScheduleInfo, "GET", route("schedules", name))

    @stream
    async def schedule_ticks(self, name: str, *, limit: int | None = None) -> AsyncIterator[TickInfo]:
        """Yield a schedule's history, newest first: each time that it was due, and what happened."""
        async for tick in self._transport.pages(TickInfo, route("schedules", name, "ticks"), limit):
            yield tick

    @call
    async def pause_schedule(self, name: str) -> ScheduleInfo:
        """Pause a schedule. A job that it has already submitted goes on."""
        return await self._transport.ask(ScheduleInfo, "POST", route("schedules", name, "pause"), harmless=True)

    @call
    async def resume_schedule(self, name: str) -> ScheduleInfo:
        """Resume a paused schedule. It does not run the jobs that it missed while paused."""
        return await self._transport.ask(ScheduleInfo, "POST", route("schedules", name, "resume"), harmless=True)

    @call
    async def run_schedule(self, name: str) -> J:
        """Submit a schedule's job now. Raises Conflict if its last job has not ended."""
        info = await self._transport.ask(JobInfo, "POST", route("schedules", name, "runs"), headers=new_job())
        return self._job_type(self._transport, info)

    @call
    async def delete_schedule(self, name: str) -> None:
        """Remove a schedule and its history. Its jobs stay."""
        await self._transport.send("DELETE", route("schedules", name))
