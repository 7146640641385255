"""Blobs in an S3 bucket. The endpoint and the credentials come from the usual AWS_ variables."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import BinaryIO

from obstore.exceptions import BaseError
from obstore.store import S3Store

from raygate.blobs.base import MissingBlob
from raygate.domain.errors import Invalid, Unavailable

log = logging.getLogger(__name__)


class S3Blobs:
    def __init__(self, url: str) -> None:
        if not url.startswith("s3://"):
            raise Invalid("server.blobs must look like s3://BUCKET/PREFIX; leave it out for the data folder")
        # Few retries: a client is better served by a quick 503.
        self._store = S3Store.from_url(url, retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)})

    async def put(self, key: str, content: bytes | BinaryIO) -> None:
        with _translated(key):
            await self._store.put_async(key, content, max_concurrency=2)

    async def get(self, key: str, start: int = 0) -> bytes:
        with _translated(key):
            found = await self._store.get_async(key, options={"range": {"offset": start}} if start else None)
            return bytes(await found.bytes_async())

    async def stream(self, key: str) -> AsyncIterator[bytes]:
        with _translated(key):
            async for chunk in (await self._store.get_async(key)).stream(min_chunk_size=2**20):
                yield bytes(chunk)

    async def delete(self, keys: list[str]) -> None:
        with _translated("several"):
            await self._store.delete_async(keys)

    async def delete_under(self, prefix: str) -> None:
        with _translated(prefix):
            async for batch in self._store.list(prefix, chunk_size=1000):
                await self._store.delete_async([blob["path"] for blob in batch])


@contextlib.contextmanager
def _translated(key: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingBlob(key) from None
    except (BaseError, OSError) as error:
        log.warning("the blob store is unavailable: %s", str(error).partition("\n")[0])
        raise Unavailable("the gateway's blob store is unavailable; try again shortly") from error
