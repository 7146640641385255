"""Ray's Jobs, packages, logs and state routes, with a deadline on every call."""

import contextlib
import functools
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import httpx2

from raygate.rayclient.endpoint import Endpoint

_QUICK = httpx2.Timeout(10, connect=5)
_SLOW = httpx2.Timeout(60, connect=5)
_ENDLESS = httpx2.Timeout(10, connect=5, read=None)
_LOG_POLL_SECONDS = 0.05


class RayUnreachable(Exception):
    """No usable answer. The request may or may not have taken effect."""


class RayRefused(Exception):
    """Ray will never accept this request."""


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


@functools.cache
def default_ssl_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def http_client(endpoint: Endpoint) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        base_url=endpoint.url,
        headers=endpoint.headers,
        auth=endpoint.auth,
        verify=endpoint.ssl_context or default_ssl_context(),
        trust_env=False,
        timeout=_QUICK,
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=8),
    )


class RayClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._http = http_client(endpoint)
        # Log streams stay open for as long as their jobs, and would slow every look-up in the other pool.
        self._streams = http_client(endpoint)

    async def close(self) -> None:
        await self._http.aclose()
        await self._streams.aclose()

    async def session(self) -> str:
        """A name that changes when the head is replaced."""
        return str(_json(await self.request("GET", "/api/version"), dict).get("session_name", ""))

    async def ensure_package(self, name: str, size: int, content: Callable[[], AsyncIterator[bytes]]) -> None:
        # The GET also pins the package until the job refers to it.
        if (await self.request("GET", f"/api/packages/gcs/{name}")).status_code == 200:
            return
        headers = {"Content-Length": str(size)}
        _ok(await self.request("PUT", f"/api/packages/gcs/{name}", content=content(), headers=headers, timeout=_SLOW))

    async def submit(self, body: dict[str, Any]) -> None:
        """Returns once Ray has a job of this submission id, whether from this call or an earlier one."""
        response = await self.request("POST", "/api/jobs/", json=body, timeout=_SLOW)
        if response.is_success or f"{body['submission_id']} already exists" in response.text:
            return
        # Ray answers 500 both for a bad value and for an agent that is not up yet.
        if response.status_code == 400 or any(kind in response.text for kind in ("\nValueError: ", "\nTypeError: ")):
            raise RayRefused(_last_line(response.text))
        _ok(response)

    async def job(self, submission_id: str) -> RayJob | None:
        response = await self.request("GET", f"/api/jobs/{submission_id}")
        # A proxy in front of Ray can answer 404 too, and that says nothing of the job.
        if response.status_code == 404 and f"{submission_id} does not exist" in response.text:
            return None
        return RayJob(_json(response, dict))

    async def jobs(self) -> dict[str, RayJob]:
        records = _json(await self.request("GET", "/api/jobs/"), list)
        return {record["submission_id"]: RayJob(record) for record in records if record.get("submission_id")}

    async def stop(self, submission_id: str) -> None:
        _ok(await self.request("POST", f"/api/jobs/{submission_id}/stop"))

    async def log(self, submission_id: str, node: str, *, follow: bool) -> AsyncGenerator[bytes]:
        """The exact bytes from the start; these routes take no offset. A followed log never ends by itself."""
        query: dict[str, Any] = {"node_id": node, "filename": f"job-driver-{submission_id}.log", "lines": -1}
        query |= {"interval": _LOG_POLL_SECONDS} if follow else {"timeout": 3600}
        path, timeout = ("/api/v0/logs/stream", _ENDLESS) if follow else ("/api/v0/logs/file", _SLOW)
        with _reaching():
            async with self._streams.stream("GET", path, params=query, timeout=timeout) as response:
                if not response.is_success:
                    await response.aread()
                    _ok(response)
                async for chunk in response.aiter_bytes():
                    yield chunk

    async def state(self, kind: str, **filters: str) -> list[dict[str, Any]]:
        """Up to 100 rows of Ray's state API, such as "tasks" or "nodes"."""
        query = {"detail": "1", "filter_keys": [*filters], "filter_values": [*filters.values()]}
        response = await self.request(
            "GET", f"/api/v0/{kind}", params=query | {"filter_predicates": ["="] * len(filters)}
        )
        return list(_json(response, dict)["data"]["result"]["result"])

    async def request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        with _reaching():
            return await self._http.request(method, path, **options)


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except httpx2.TimeoutException:
        raise RayUnreachable("it does not answer in time") from None
    except httpx2.HTTPError as error:
        raise RayUnreachable(f"no connection ({str(error) or type(error).__name__})") from None


def _ok(response: httpx2.Response) -> None:
    if response.status_code in (401, 403):
        raise RayUnreachable(f"it refuses the gateway's credentials (HTTP {response.status_code})")
    if not response.is_success:
        raise RayUnreachable(f"it answers HTTP {response.status_code}: {_last_line(_words(response))}")


def _words(response: httpx2.Response) -> str:
    """Kubernetes' proxy answers with a JSON Status."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(response.json()["message"])
    return response.text


def _json(response: httpx2.Response, kind: type) -> Any:
    _ok(response)
    with contextlib.suppress(ValueError):
        if isinstance(body := response.json(), kind):
            return body
    raise RayUnreachable("it does not answer as Ray does")


def _last_line(text: str) -> str:
    """Ray's errors are often whole tracebacks."""
    return text.strip(" \n.").rpartition("\n")[2][:300]
