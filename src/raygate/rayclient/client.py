"""Ray's Jobs, packages, logs and state routes, with a deadline on every call."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from raygate.rayclient.connection import Connection
from raygate.rayclient.endpoint import Endpoint
from raygate.rayclient.errors import RayRefused

_SLOW_SECONDS = 60
_LOG_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class RayJob:
    record: dict[str, Any]

    @property
    def status(self) -> str:
        return str(self.record["status"])

    @property
    def ended(self) -> bool:
        return self.status in ("SUCCEEDED", "FAILED", "STOPPED")

    @property
    def node(self) -> str | None:
        """Where its driver runs or ran; None if it never started."""
        return self.record.get("driver_node_id")


class RayClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.http = Connection(endpoint)

    async def close(self) -> None:
        await self.http.close()

    async def session(self) -> str:
        """A name that changes when the head is replaced."""
        return str((await self.http.request("GET", "/api/version")).json(dict).get("session_name", ""))

    async def ensure_package(self, name: str, size: int, content: Callable[[], AsyncIterator[bytes]]) -> None:
        path = f"/api/packages/gcs/{name}"
        # The GET also pins the package until the job refers to it.
        if not (await self.http.request("GET", path)).ok:
            (await self.http.upload(path, size, content(), silence=_SLOW_SECONDS)).check()

    async def submit(self, body: dict[str, Any]) -> None:
        """Returns once Ray has a job of this submission id, whether from this call or an earlier one."""
        answer = await self.http.request("POST", "/api/jobs/", json=body, seconds=_SLOW_SECONDS)
        if answer.ok or f"{body['submission_id']} already exists" in answer.text:
            return
        # Ray answers 500 both for a bad value and for an agent that is not up yet.
        if answer.status == 400 or any(kind in answer.text for kind in ("\nValueError: ", "\nTypeError: ")):
            raise RayRefused(answer.last_line)
        answer.check()

    async def job(self, submission_id: str) -> RayJob | None:
        answer = await self.http.request("GET", f"/api/jobs/{submission_id}")
        # A proxy in front of Ray can answer 404 too, and that says nothing of the job.
        if answer.status == 404 and f"{submission_id} does not exist" in answer.text:
            return None
        return RayJob(answer.json(dict))

    async def jobs(self) -> dict[str, RayJob]:
        records = (await self.http.request("GET", "/api/jobs/")).json(list)
        return {record["submission_id"]: RayJob(record) for record in records if record.get("submission_id")}

    async def stop(self, submission_id: str) -> None:
        (await self.http.request("POST", f"/api/jobs/{submission_id}/stop")).check()

    def log(self, submission_id: str, node: str, *, follow: bool) -> AsyncGenerator[bytes]:
        """The exact bytes from the start; these routes take no offset. A followed log never ends by itself."""
        query = {"node_id": node, "filename": f"job-driver-{submission_id}.log", "lines": -1}
        if follow:
            return self.http.download("/api/v0/logs/stream", query | {"interval": _LOG_POLL_SECONDS}, silence=None)
        return self.http.download("/api/v0/logs/file", query | {"timeout": 3600}, silence=_SLOW_SECONDS)

    async def state(self, kind: str, **filters: str) -> list[dict[str, Any]]:
        """Up to 100 rows of Ray's state API, such as "tasks" or "nodes"."""
        query = {"detail": "1", "filter_keys": [*filters], "filter_values": [*filters.values()]}
        answer = await self.http.request(
            "GET", f"/api/v0/{kind}", params=query | {"filter_predicates": ["="] * len(filters)}
        )
        return list(answer.json(dict)["data"]["result"]["result"])
