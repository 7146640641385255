"""What tells why a job fails or hangs."""

from collections import deque
from collections.abc import AsyncIterator

from raygate.domain.jobs.stack_views import Stacks
from raygate.sdk.errors import Invalid
from raygate.sdk.http.blocking import call, stream
from raygate.sdk.http.transport import Link, route

_LEAST_PATIENCE = 30.0  # The gateway waits for Ray before it answers these.
_OUTAGE_IN_TIMEOUTS = 5


class DiagnosisCalls:
    id: str
    _link: Link

    @stream
    async def worker_logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        attempt: int | None = None,
        task: str | None = None,
        actor: str | None = None,
        node: str | None = None,
    ) -> AsyncIterator[bytes]:
        """What its tasks and actors printed, in pieces of whole lines. Each line begins with its source.

        `task`, `actor` and `node` keep the lines of that name, class or address. The others are as for `logs`.
        """
        if follow and attempt is not None:
            raise Invalid("a followed log runs through all attempts; ask for one attempt, or follow")
        path = route("jobs", self.id, "workers", "log")
        wanted: dict[str, object] = {"attempt": attempt, "task": task, "actor": actor, "node": node}
        # The gateway counts a tail before it filters.
        last = deque[bytes](maxlen=tail) if tail is not None and (task or actor or node) else None
        place: dict[str, object] = {"tail": tail if last is None else None}
        patience, size = max(self._link.timeout, _LEAST_PATIENCE), None
        while True:
            page = await self._link.send("GET", path, params=wanted | place, timeout=patience)
            end, lines = int(page.headers["X-Log-End"]), page.content
            size = int(page.headers["X-Log-Size"]) if size is None else size
            if last is not None:
                last.extend(lines.splitlines(keepends=True))
                lines, last = (b"".join(last), None) if end >= size else (b"", last)
            if lines:
                yield lines
            if page.headers["X-Log-Complete"] == "true" or (end >= size and not follow):
                return
            place = {"offset": end, "wait": follow}
            patience = max(_OUTAGE_IN_TIMEOUTS * self._link.timeout, _LEAST_PATIENCE)

    @call
    async def ray_logs(self, *, attempt: int | None = None) -> bytes:
        """What Ray and the platform said of a failed attempt: its failed tasks, Ray's warnings, the pods' events."""
        path = route("jobs", self.id, "ray", "log")
        return (await self._link.send("GET", path, params={"attempt": attempt})).content

    @call
    async def stack(self) -> Stacks:
        """Where its driver and busy workers are now. After a timeout, where they were shortly before it."""
        patience = max(self._link.timeout, _LEAST_PATIENCE)
        return await self._link.ask(Stacks, "GET", route("jobs", self.id, "stacks"), timeout=patience)
