"""Gives one async interface to a streamed response of httpx2's blocking or async client."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from typing import TypeVar

import httpx2

from raygate.sdk.http.blocking import iterate

T = TypeVar("T")

_LARGEST_EVENT = 64 * 2**20


class Stream:
    """A streamed response. With `blocking`, it comes from `httpx2.Client`, and no method suspends."""

    def __init__(self, response: httpx2.Response, *, blocking: bool) -> None:
        self.response = response
        self.headers = response.headers
        self._blocking = blocking

    @property
    def num_bytes_downloaded(self) -> int:
        return self.response.num_bytes_downloaded

    def aiter_bytes(self) -> AsyncIterator[bytes]:
        return _as_async(self.response.iter_bytes()) if self._blocking else self.response.aiter_bytes()

    def aiter_raw(self) -> AsyncIterator[bytes]:
        """Return the body's pieces as they were sent, with no decompression."""
        return _as_async(self.response.iter_raw()) if self._blocking else self.response.aiter_raw()

    def events(self, chunks: AsyncIterator[bytes]) -> AsyncIterable[httpx2.ServerSentEvent]:
        """Parse these pieces of the body as server-sent events."""
        headers = {"Content-Type": self.headers.get("Content-Type", "")}
        content = iterate(chunks) if self._blocking else chunks
        body = httpx2.Response(200, headers=headers, content=content, request=self.response.request)
        source = httpx2.EventSource(body, _LARGEST_EVENT)
        return _as_async(source) if self._blocking else source

    async def aread(self) -> None:
        """Read all of the body into `response`."""
        self.response.read() if self._blocking else await self.response.aread()

    async def aclose(self) -> None:
        self.response.close() if self._blocking else await self.response.aclose()


async def _as_async(items: Iterable[T]) -> AsyncGenerator[T, None]:
    for item in items:
        yield item
