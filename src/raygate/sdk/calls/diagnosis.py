"""The calls that show why a job fails or hangs: worker logs, Ray's logs and stacks."""

from collections import deque
from collections.abc import AsyncIterator

from raygate.domain.jobs.stack_views import Stacks
from raygate.sdk.errors import Invalid
from raygate.sdk.http.blocking import call, stream
from raygate.sdk.http.transport import Transport, route

_SHORTEST_TIMEOUT = 30.0  # The gateway waits for Ray before it answers these.
_OUTAGE_IN_TIMEOUTS = 5


class DiagnosisCalls:
    id: str
    _transport: Transport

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
        """Yield what the job's tasks and actors printed, in chunks of whole lines that begin with their source.

        `task`, `actor` and `node` keep only the lines of that task name, actor class or node address. `follow`, `tail`
        and `attempt` are as for `logs`.
        """
        if follow and attempt is not None:
            raise Invalid("a followed log runs through all attempts; ask for one attempt, or follow")
        path = route("jobs", self.id, "workers", "log")
        wanted: dict[str, object] = {"attempt": attempt, "task": task, "actor": actor, "node": node}
        # The gateway applies `tail` before it filters, so the tail of a filtered log is taken here.
        last = deque[bytes](maxlen=tail) if tail is not None and (task or actor or node) else None
        place: dict[str, object] = {"tail": tail if last is None else None}
        timeout, size = max(self._transport.timeout, _SHORTEST_TIMEOUT), None
        while True:
            page = await self._transport.send("GET", path, params=wanted | place, timeout=timeout)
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
            timeout = max(_OUTAGE_IN_TIMEOUTS * self._transport.timeout, _SHORTEST_TIMEOUT)

    @call
    async def ray_logs(self, *, attempt: int | None = None) -> bytes:
        """Return what Ray and the platform reported on a failed attempt: failed tasks, warnings and pod events."""
        path = route("jobs", self.id, "ray", "log")
        return (await self._transport.send("GET", path, params={"attempt": attempt})).content

    @call
    async def stack(self) -> Stacks:
        """Return the Python stacks of the job's driver and busy workers.

        For a job that timed out, these are the stacks from shortly before the timeout.
        """
        timeout = max(self._transport.timeout, _SHORTEST_TIMEOUT)
        return await self._transport.ask(Stacks, "GET", route("jobs", self.id, "stacks"), timeout=timeout)
