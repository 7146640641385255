"""Blobs in an S3 bucket. The endpoint and the credentials come from the usual AWS_ variables."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, BinaryIO

from obstore.exceptions import BaseError
from obstore.store import S3Store

from raygate.blobs.base import MissingBlob
from raygate.domain.errors import Invalid, Unavailable

if TYPE_CHECKING:
    from obstore.store import RetryConfig

log = logging.getLogger(__name__)

_RANGE = 4 * 2**20


class S3Blobs:
    def __init__(self, url: str) -> None:
        if not url.startswith("s3://"):
            raise Invalid("server.blobs must look like s3://BUCKET/PREFIX; leave it out for the data folder")
        # Few retries: a client is better served by a quick 503.
        retries: RetryConfig = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}
        try:
            self._store = S3Store.from_url(url, retry_config=retries)
        except (BaseError, ValueError) as error:
            raise Invalid(f"cannot use server.blobs: {_cause(error)}") from None

    async def put(self, key: str, content: bytes | BinaryIO) -> None:
        with _translated():
            await self._store.put_async(key, content, max_concurrency=2)

    async def get(self, key: str, start: int = 0) -> bytes:
        with _translated(key):
            found = await self._store.get_async(key, options={"range": {"offset": start}} if start else None)
            return bytes(await found.bytes_async())

    async def stream(self, key: str) -> AsyncIterator[bytes]:
        with _translated(key):
            # In ranges, because one request has 30 seconds in all, however slowly its reader takes it.
            size = (await self._store.head_async(key))["size"]
            for start in range(0, size, _RANGE):
                yield bytes(await self._store.get_range_async(key, start=start, end=min(start + _RANGE, size)))

    async def keys(self) -> AsyncIterator[str]:
        with _translated():
            async for batch in self._store.list(chunk_size=1000):
                for blob in batch:
                    yield blob["path"]

    async def delete(self, keys: list[str]) -> None:
        with _translated():
            await self._store.delete_async(keys)

    async def delete_under(self, prefix: str) -> None:
        with _translated():
            async for batch in self._store.list(prefix, chunk_size=1000):
                await self._store.delete_async([blob["path"] for blob in batch])


@contextlib.contextmanager
def _translated(wanted: str | None = None) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        if wanted and isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
            raise MissingBlob(wanted) from None
        log.warning("the blob store is unavailable: %s", _cause(error))
        raise Unavailable("the gateway's blob store is unavailable; try again shortly") from error


def _cause(error: Exception) -> str:
    return str(error).partition("\n\nDebug source")[0].replace("\n", " ")
