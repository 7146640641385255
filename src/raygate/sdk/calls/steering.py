"""Changing a job, and running it again differently."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from raygate.domain.views import JobInfo
from raygate.sdk.http.blocking import call
from raygate.sdk.http.transport import Link, route
from raygate.sdk.options import UpdateOptions, job_spec


class SteeringCalls:
    id: str
    _link: Link
    _seen: JobInfo | None

    @call
    async def update(self, **changes: Unpack[UpdateOptions]) -> JobInfo:
        """Change a waiting job, or a running one's `timeout`. Raises Conflict if it is too late."""
        self._seen = await self._link.ask(
            JobInfo, "POST", route("jobs", self.id, "update"), json=changes, harmless=True
        )
        return self._seen


async def overrides_of(link: Link, command: str | Sequence[str] | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a rerun's body that changes the job, once any new code is uploaded."""
    from raygate.sdk.calls.submitting import upload_job

    spec = await upload_job(link, job_spec(command, options), None)
    overrides = {key: value for key, value in spec.items() if value or key != "runtime_env"}
    return {"overrides": overrides} if overrides else {}
