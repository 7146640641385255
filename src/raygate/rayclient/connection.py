"""HTTP to one cluster. It is aiohttp's, since httpx2 takes several times the CPU for each poll and each log line."""

import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import aiohttp
import httpx2

from raygate.rayclient.endpoint import Endpoint, streaming_client
from raygate.rayclient.errors import RayUnauthorized, RayUnreachable

_CONNECT_SECONDS = 5
_IDLE_SECONDS = 5  # Less than any proxy keeps a connection, so that a request rarely meets a closed one.


@dataclass(frozen=True)
class Answer:
    status: int
    text: str

    @classmethod
    async def of(cls, response: aiohttp.ClientResponse) -> "Answer":
        return cls(response.status, await response.text("utf-8", errors="replace"))

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def last_line(self) -> str:
        """Ray's errors are often whole tracebacks, and Kubernetes' proxy answers with a JSON Status."""
        words = self.text
        with contextlib.suppress(ValueError, KeyError, TypeError):
            words = str(json.loads(words)["message"])
        return words.strip(" \n.").rpartition("\n")[2][:300]

    def check(self) -> None:
        if self.status in (401, 403):
            raise RayUnauthorized(f"it refuses the gateway's credentials (HTTP {self.status})")
        if not self.ok:
            raise RayUnreachable(f"it answers HTTP {self.status}: {self.last_line}")

    def json(self, kind: type) -> Any:
        self.check()
        with contextlib.suppress(ValueError):
            if isinstance(body := json.loads(self.text), kind):
                return body
        raise RayUnreachable("it is not a Ray dashboard: its answer is not Ray's JSON")


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._responses: set[aiohttp.ClientResponse] = set()

    async def request(self, method: str, path: str, *, seconds: float = 10, **options: Any) -> Answer:
        async with self._send(method, path, total=seconds, **options) as response:
            return await Answer.of(response)

    def download(
        self, path: str, query: dict[str, Any], *, silence: float
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """It may take any time, but not fall silent for longer than `silence`."""
        return self._send("GET", path, silence=silence, params=query)

    async def upload(self, path: str, size: int, content: AsyncIterator[bytes], *, silence: float) -> Answer:
        """aiohttp cannot time a stalled write, and would hide what `content` raises."""
        timeout = httpx2.Timeout(silence, connect=_CONNECT_SECONDS)
        with _reaching():
            async with streaming_client(self._endpoint) as http:
                response = await http.put(path, content=content, headers={"Content-Length": str(size)}, timeout=timeout)
        return Answer(response.status_code, response.text)

    async def close(self) -> None:
        """Calls under way and later ones raise RayUnreachable. The session alone would leave readers waiting."""
        for response in self._responses:
            response.close()
        await self._session.close()

    @contextlib.asynccontextmanager
    async def _send(
        self, method: str, path: str, total: float | None = None, silence: float | None = None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:
            raise RayUnreachable("the gateway has closed its connection to it")
        timeout = aiohttp.ClientTimeout(total=total, connect=_CONNECT_SECONDS, sock_read=silence)
        options |= {"timeout": timeout, "ssl": self._endpoint.trust, "allow_redirects": False}
        with _reaching():
            async with self._session.request(method, self._endpoint.url + path, **options) as response:
                self._responses.add(response)
                try:
                    yield response
                finally:
                    self._responses.remove(response)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        auth = self._endpoint.auth
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            headers=self._endpoint.headers,
            middlewares=[partial(_sign, auth)] if auth else (),
        )


async def _sign(
    auth: httpx2.Auth, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Kubernetes' credentials set one header, and may renew it once they are told of a 401."""
    async with contextlib.aclosing(auth.async_auth_flow(httpx2.Request(request.method, str(request.url)))) as flow:
        signed = await anext(flow)
        while True:
            if credential := signed.headers.get("Authorization"):
                request.headers["Authorization"] = credential
            response = await send(request)
            try:
                signed = await flow.asend(httpx2.Response(response.status))
            except StopAsyncIteration:
                return response
            response.close()


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    """Most of aiohttp's errors are not quoted, since they hold the URL or the headers."""
    try:
        yield
    except (TimeoutError, httpx2.TimeoutException):
        raise RayUnreachable("it does not answer in time") from None
    except aiohttp.ClientConnectorError as error:
        raise RayUnreachable(f"no connection ({error.os_error})") from None
    except httpx2.HTTPError as error:
        raise RayUnreachable(f"no connection ({str(error) or type(error).__name__})") from None
    except ValueError:
        raise RayUnreachable("its url and headers make no valid request; check them in the configuration") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
        raise RayUnreachable("no connection (the answer broke off, or was not HTTP)") from None
