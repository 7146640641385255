import random

import pytest

from raygate.blobs.base import MissingBlob

pytestmark = pytest.mark.anyio


async def keys(blobs):
    return sorted([key async for key in blobs.keys()])  # noqa: SIM118


async def test_a_blob_is_read_whole_or_from_an_offset_and_can_be_replaced(blobs):
    await blobs.put("a/b", b"first")
    await blobs.put("a/b", b"0123456789")
    assert (await blobs.get("a/b"), await blobs.get("a/b", 7)) == (b"0123456789", b"789")


@pytest.mark.parametrize("size", [0, 1, 11 * 2**20 + 1])
async def test_a_file_is_streamed_back_in_bounded_pieces(blobs, tmp_path, size):
    content = random.Random(size).randbytes(size)
    (tmp_path / "upload").write_bytes(content)
    with (tmp_path / "upload").open("rb") as file:
        await blobs.put("a/b", file)

    pieces = [piece async for piece in blobs.stream("a/b")]

    assert b"".join(pieces) == content
    assert all(len(piece) <= 4 * 2**20 for piece in pieces)


async def test_a_missing_blob_is_told_apart(blobs):
    await blobs.put("a/b", b"x")
    with pytest.raises(MissingBlob):
        await blobs.get("a/c")
    with pytest.raises(MissingBlob):
        await anext(blobs.stream("a/c"))


async def test_deleting_can_be_repeated_and_spares_names_that_only_begin_alike(blobs):
    for key in ("logs/1/1/5", "logs/1/2/5", "logs/10/1/5", "logs/2/1/5"):
        await blobs.put(key, b"x")
    for _ in range(2):
        await blobs.delete_under("logs/1")
        await blobs.delete(["logs/2/1/5", "never/there"])
        assert await keys(blobs) == ["logs/10/1/5"]
