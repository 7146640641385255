import asyncio
import io

from raygate.blobs import bucket
from tests.support.storage import s3


def test_parts_grow_so_that_no_file_needs_more_than_the_store_allows(monkeypatch):
    for name, value in s3().variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(bucket, "_MOST_PARTS", 2)
    blobs, size = bucket.BucketBlobs(s3().new_prefix()), 16 * 2**20 + 1

    async def put():
        await blobs.put("large", io.BytesIO(bytes(size)))

    asyncio.run(put())

    stored = blobs._store.head("large")
    assert stored["size"] == size
    assert stored["e_tag"].strip('"').endswith("-2")  # S3 ends it with the number of parts.
