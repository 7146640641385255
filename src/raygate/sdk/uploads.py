"""Turning a runtime_env that names local files into one that a cluster can use."""

import difflib
import logging
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import IO, Any

import httpx2

from raygate.domain.views import Identity
from raygate.sdk.errors import Invalid, NotFound
from raygate.sdk.link import Link, route
from raygate.sdk.packages import CHUNK, Package, Tar, module_package, working_dir_package
from raygate.sdk.requirements import read_requirements

Progress = Callable[[str, int, int], None]

_COMMON_KEYS = {"working_dir", "py_modules", "pip", "uv", "conda", "env_vars", "excludes", "config"}
_logger = logging.getLogger("raygate")


async def upload_runtime_env(
    link: Link, env: dict[str, Any], progress: Progress | None = None, *, dry_run: bool = False
) -> dict[str, Any]:
    """What has the wrong type is passed on, for the gateway to refuse."""

    async def sent(value: object) -> object:
        if not isinstance(value, Package):
            return value
        return "gcs://" + await _upload(link, value, progress, dry_run)

    try:
        env = await link.work(_read_local_files, env)
        if "working_dir" in env:
            env["working_dir"] = await sent(env["working_dir"])
        if isinstance(env.get("py_modules"), list):
            env["py_modules"] = [await sent(module) for module in env["py_modules"]]
    except OSError as error:
        raise Invalid(f"cannot read {error.filename or 'the files of the job'}: {error.strerror or error}") from None
    return env


def _read_local_files(given: dict[str, Any]) -> dict[str, Any]:
    env = dict(given)
    _warn_of_typos(env)
    excludes = env.pop("excludes", None) or []
    if not isinstance(excludes, list) or not all(isinstance(pattern, str) for pattern in excludes):
        raise Invalid("runtime_env.excludes takes a list of patterns, as in .gitignore")
    if path := _local(env.get("working_dir")):
        env["working_dir"] = working_dir_package(path, excludes)
    if isinstance(modules := env.get("py_modules"), list):
        env["py_modules"] = [module_package(path, excludes) if (path := _local(each)) else each for each in modules]
    for installer in ("pip", "uv"):
        wanted = env.get(installer)
        if path := _local(wanted):
            env[installer] = read_requirements(path)
        elif isinstance(wanted, dict) and (path := _local(wanted.get("packages"))):
            env[installer] = wanted | {"packages": read_requirements(path)}
    if (path := _local(env.get("conda"))) and path.suffix in (".yaml", ".yml"):
        from raygate.domain.yaml_files import load_mapping

        env["conda"] = load_mapping(path.read_bytes(), str(path))
    return env


def _warn_of_typos(env: dict[str, Any]) -> None:
    """Ray takes any key, since a cluster may have a plug-in for it, so a misspelt one would be ignored in silence."""
    for key in env.keys() - _COMMON_KEYS:
        if near := difflib.get_close_matches(str(key).lower(), _COMMON_KEYS, n=1, cutoff=0.75):
            _logger.warning("Ray ignores runtime_env.%s unless a plug-in reads it; did you mean %r?", key, near[0])


def _local(value: object) -> Path | None:
    if not isinstance(value, str) or not value or "://" in value or "\0" in value:
        return None
    # Not resolved: a linked module is imported by the link's name.
    return Path(os.path.abspath(os.path.expanduser(value)))  # noqa: PTH100, PTH111


async def _upload(link: Link, package: Package, progress: Progress | None, dry_run: bool) -> str:
    me = await link.ask(Identity, "GET", route("me"))
    limit = me.max_package_size
    if isinstance(package, Tar):
        package = Tar(package.path, me.max_unpacked_size)
    name = await link.work(package.name, limit)
    if await _exists(link, name):
        return name
    name, file = await link.work(package.build, limit)
    with file:
        if not dry_run:
            await send_file(link, route("packages", name), file, str(package.path), progress)
    return name


async def _exists(link: Link, name: str) -> bool:
    try:
        await link.send("HEAD", route("packages", name))
    except NotFound:
        return False
    return True


async def send_file(link: Link, path: str, file: IO[bytes], label: str, progress: Progress | None) -> httpx2.Response:
    """Stream `file` to the gateway, from its start again on each try."""
    size = file.seek(0, os.SEEK_END)

    async def chunks() -> AsyncIterator[bytes]:
        file.seek(0)
        while chunk := await link.work(file.read, min(CHUNK, size - file.tell())):
            yield chunk
            if progress:
                progress(label, file.tell(), size)

    return await link.send("PUT", path, content=chunks, headers={"Content-Length": str(size)})
