"""Uploaded code. It is kept per project, because the names that Ray's client gives it prove nothing."""

import asyncio
import contextlib
import hashlib
import re
import tempfile
import time
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from typing import BinaryIO

from raygate.domain.callers import Caller
from raygate.domain.errors import Invalid, Unavailable
from raygate.domain.names import random_name
from raygate.domain.runtime_env import ARCHIVE_ENDINGS, RuntimeEnv, package_names
from raygate.domain.states import Role
from raygate.services.archives import check_archive
from raygate.services.gateway import Gateway
from raygate.store import packages
from raygate.store.database import Tx

_WHEEL = re.compile(r"[^-]+-[^-]+(-\d[^-]*)?-[^-]+-[^-]+-[^-]+\.whl")
_TOUCH_AFTER = 60


@dataclass(frozen=True)
class Upload:
    file: BinaryIO
    size: int
    digest: str


@contextlib.asynccontextmanager
async def received(gateway: Gateway, content: AsyncIterable[bytes]) -> AsyncIterator[Upload]:
    """The content in a file without a name, so that an upload that breaks off leaves nothing."""
    digest = hashlib.sha256()
    try:
        with tempfile.TemporaryFile(dir=gateway.data_dir) as file:
            async for chunk in content:
                digest.update(chunk)
                await asyncio.to_thread(file.write, chunk)
            size = file.tell()
            file.seek(0)
            yield Upload(file, size, digest.hexdigest())
    except OSError as error:
        raise Unavailable(f"the gateway cannot use its disk ({error.strerror}); try again shortly") from error


async def exists(gateway: Gateway, caller: Caller, name: str) -> bool:
    """Whether an upload can be skipped. Never for a wheel, which keeps its name when it is rebuilt."""
    _check_name(name)
    package = await gateway.db.read(packages.latest, caller.project, name)
    if package is None or name.endswith(".whl"):
        return False
    return time.time() - package.used_at < _TOUCH_AFTER or await gateway.db.write(packages.touch, package.key)


async def put(gateway: Gateway, caller: Caller, name: str, content: AsyncIterable[bytes]) -> None:
    caller.require(Role.MEMBER, "upload packages")
    _check_name(name)
    async with received(gateway, content) as upload:
        known = await gateway.db.read(packages.latest, caller.project, name)
        if known and known.digest == upload.digest and await gateway.db.write(packages.touch, known.key):
            return
        await asyncio.to_thread(check_archive, upload.file, name, gateway.config.limits.unpacked_size)
        now = time.time()
        package = packages.Package(
            key=random_name(24),
            project=caller.project,
            name=name,
            digest=upload.digest,
            size=upload.size,
            uploaded_at=now,
            used_at=now,
        )
        upload.file.seek(0)
        await gateway.blobs.put(package.blob, upload.file)
    await gateway.db.write(packages.add, package)


def pin(tx: Tx, project: str, env: RuntimeEnv) -> dict[str, str]:
    """The key that each package name in `env` stands for now."""
    keys = {}
    for name in package_names(env):
        package = packages.latest(tx, project, name)
        if package is None:
            raise Invalid(f"the package gcs://{name[:200]} has not been uploaded to this project; upload it first")
        keys[name] = package.key
    return keys


def _check_name(name: str) -> None:
    is_archive = name.endswith(ARCHIVE_ENDINGS) or _WHEEL.fullmatch(name)
    if not (re.fullmatch(r"[A-Za-z0-9._+!-]{1,200}", name) and is_archive):
        raise Invalid(
            f"a package's name is a wheel's file name, or letters, digits and . _ + - ending in "
            f"{', '.join(ARCHIVE_ENDINGS)}"
        )
