import os

import pytest

from raygate.blobs.bucket import BucketBlobs
from raygate.blobs.disk import DiskBlobs
from tests.support.storage import fresh_storage


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def blobs(tmp_path, monkeypatch):
    with fresh_storage() as (server, variables):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield BucketBlobs(server["blobs"]) if variables else DiskBlobs(tmp_path / "blobs")
