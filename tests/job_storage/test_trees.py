"""Folders and buckets give the same answers, and a job's folder cannot lead the gateway elsewhere."""

import asyncio
import os

import pytest
from obstore.store import from_url

from raygate.blobs import trees
from raygate.blobs.trees import BucketTree, FolderTree
from raygate.domain.errors import Invalid, TooLarge
from raygate.domain.jobs.storage import check_root, new_key, parts_of
from tests.support.storage import DEFAULT, s3

FILES = {"key/a": b"", "key/b/c d/e": b"x" * 5_000_000, "key/b/f": b"f", "key/bb": b"bb", "key2/other": b"other"}


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return FolderTree(tmp_path, ["root"])


@pytest.fixture
def tree(folder, monkeypatch):
    if DEFAULT != "production":
        return folder
    for name, value in s3().variables.items():
        monkeypatch.setenv(name, value)
    store = from_url(url := s3().new_prefix())
    for name, content in FILES.items():
        store.put(name, content)
    return BucketTree(url)


def names(tree, under="", after="", limit=100, key="key"):
    return [file.name for file in asyncio.run(tree.files(key, parts_of(under), parts_of(after), limit))]


def content(tree, name):
    async def read():
        found = await tree.read("key", parts_of(name))
        return found and (found[0], b"".join([chunk async for chunk in found[1]]))

    return asyncio.run(read())


def test_listing_reading_and_deleting(tree):
    assert names(tree) == ["a", "b/c d/e", "b/f", "bb"]
    assert names(tree, limit=2) + names(tree, after="b/c d/e") == names(tree)
    assert names(tree, "b/") == ["b/c d/e", "b/f"]
    assert names(tree, "b", after="b/c d/e") == names(tree, "b/f") == ["b/f"]
    assert names(tree, "absent") == names(tree, "a/b") == []
    for name in names(tree):
        assert content(tree, name) == (len(FILES[f"key/{name}"]), FILES[f"key/{name}"])
    assert content(tree, "absent") is content(tree, "b") is None

    for _ in range(2):
        asyncio.run(tree.delete("key"))
    assert (names(tree), names(tree, key="key2")) == ([], ["other"])


def test_links_and_pipes_are_neither_listed_nor_read_nor_followed_by_a_deletion(folder, tmp_path):
    root = tmp_path / "root"
    (root / "key/to-file").symlink_to(root / "key2/other")
    (root / "key/to-folder").symlink_to(root / "key2")
    (root / "linked").symlink_to(root / "key2")
    os.mkfifo(root / "key/pipe")
    (root / "key" / os.fsdecode(b"\xff")).touch()

    assert names(folder) == ["a", "b/c d/e", "b/f", "bb"]
    assert names(folder, "to-folder") == names(folder, "to-folder/other") == names(folder, key="linked") == []
    assert [content(folder, name) for name in ("to-file", "to-folder/other", "pipe")] == [None] * 3
    assert not asyncio.run(folder.has("linked"))
    asyncio.run(folder.delete("key"))
    assert (root / "key2/other").exists() and not (root / "key").exists()


def test_a_listing_looks_at_a_bounded_number_of_entries(folder, monkeypatch):
    monkeypatch.setattr(trees, "_MOST_ENTRIES", 3)
    assert names(folder, "b") == ["b/c d/e", "b/f"]
    with pytest.raises(TooLarge, match="name a folder"):
        names(folder)


def test_names_stay_within_the_root():
    with pytest.raises(Invalid):
        parts_of("b/../../key2")
    for job_id in ("...", "-rf", "a b;$(c)", "日本語", "x" * 200):
        assert new_key(job_id).replace("-", "").replace("_", "").isalnum() and new_key(job_id)[0] != "-"


@pytest.mark.parametrize(
    "root", ["relative", "/", "s3://", "s3://a:password@b/c", "s3://b?x=1", "pvc://A/b", "file:///a"]
)
def test_a_root_that_could_not_work_is_refused(root):
    with pytest.raises(ValueError, match="an absolute folder"):
        check_root(root)
