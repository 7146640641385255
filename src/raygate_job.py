"""For code inside a Raygate job: its arguments, its result, its progress, its links and its project's files.

The gateway delivers this module with every job, so it uses the standard library alone, and runs on Python 3.9.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import importlib
import io
import json
import os
import ssl
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote, urlencode, urlsplit

__all__ = [
    "JobError",
    "arguments",
    "get_file",
    "inputs",
    "link",
    "list_files",
    "put_file",
    "report_progress",
    "save_result",
]

_T = TypeVar("_T")
_PATIENCE = 300  # Seconds, enough for a gateway to restart.
_PASSING = (429, 502, 503, 504)
_CHUNK = 2**20
_PROGRESS_INTERVAL = 10
_PARTIAL_CHAIN = 0x80000  # OpenSSL's flag, which `ssl` names only from Python 3.10 on.


class JobError(Exception):
    """The gateway refused the call, or stayed out of reach."""


def arguments() -> dict[str, Any]:
    """The JSON object that this job was given; empty if it has none."""
    return dict(_call("GET", "arguments", json.load))


def inputs() -> dict[str, Any]:
    """The results of the jobs that this one ran after, by step name or id. One that did not succeed gives None."""
    return dict(_call("GET", "inputs", json.load))


def save_result(result: object) -> None:
    """Store a JSON value as this job's result. The last call wins. NaN and Infinity become those strings."""
    try:
        body = json.dumps(result, default=_as_plain).encode()
    except (TypeError, ValueError) as error:
        raise JobError(f"the result is not JSON: {error}") from None
    try:
        _call("PUT", "result", _discard, body)
    except _TooLarge as error:
        raise JobError(f"{error}; store it with raygate_job.put_file and return the file's name") from None


def report_progress(fraction: float | None = None, message: str = "") -> None:
    """Show how far the job is, from 0 to 1. A report that cannot be delivered is dropped."""
    body = json.dumps({"fraction": fraction, "message": message[:1000]}, default=_as_plain).encode()
    with contextlib.suppress(_Unreachable):
        _once("PUT", "progress", _discard, body, timeout=5)


def link(name: str, url: str) -> None:
    """Show an http or https URL with this job, such as that of its run in a tracker. It replaces one of that name."""
    _call("PUT", "links", _discard, json.dumps({"name": name, "url": url}, default=str).encode())


def list_files(prefix: str = "") -> list[str]:
    """The names of the project's files that begin with `prefix`."""
    return [name for name, _ in _sizes(prefix)]


def get_file(name: str, path: str | os.PathLike[str] | None = None) -> Path:
    """Copy one of the project's files or folders to `path`, by default its own name under the current folder."""
    target = Path(path or name)
    if name.endswith("/"):
        if not _get_folder(name, target):
            raise JobError(f"there is no folder {name}; `raygate file ls` lists the files")
        return target
    try:
        _get(name, target, _Transfer(f"fetching {name}", 0))
    except _Missing as missing:
        # A shared program's arguments may name the file and not such a folder.
        if next(_sizes(name), None) is None or not _get_folder(f"{name}/", target):
            raise JobError(str(missing)) from None
    return target


def put_file(name: str, path: str | os.PathLike[str] | None = None, *, replace: bool = False) -> None:
    """Store the file or folder `path`, by default that of this name under the current folder, in the project.

    A folder's files join those that are stored under `name`. With `replace`, the others there are then removed.
    """
    source = Path(path or name)
    if others := _put_folder(name, source, replace) if source.is_dir() else _put({name: source}, name):
        _say(f"{name} replaces what {', '.join(sorted(others))} wrote")


class _Unreachable(JobError):
    pass


class _TooLarge(JobError):
    pass


class _Missing(JobError):
    pass


class _Transfer:
    """Says in the log how far a long transfer is."""

    def __init__(self, what: str, size: int) -> None:
        self.size = size
        self.done = 0
        """The bytes of the files that are through."""
        self._what = what
        self._said_at = time.monotonic()

    def show(self, position: int) -> None:
        """`position` is within the present file."""
        if time.monotonic() - self._said_at >= _PROGRESS_INTERVAL:
            self._said_at = time.monotonic()
            _say(f"{self._what}: {(self.done + position) / 2**20:,.0f} of {self.size / 2**20:,.0f} MiB")


class _Upload(io.FileIO):
    transfer: _Transfer

    def read(self, size: int | None = -1, /) -> bytes:
        self.transfer.show(self.tell())
        return super().read(size)


def _say(text: str) -> None:
    print(f"raygate_job: {text}", file=sys.stderr, flush=True)


def _sizes(prefix: str) -> Iterator[tuple[str, int]]:
    cursor = ""
    while cursor is not None:
        page = _call("GET", "files?" + urlencode({"prefix": prefix, "cursor": cursor}), json.load)
        yield from ((file["name"], file["size"]) for file in page["items"])
        cursor = page["next_cursor"]


def _get_folder(prefix: str, target: Path) -> bool:
    """False if there is no such folder."""
    sizes = dict(_sizes(prefix))
    places = {name: (target / name[len(prefix) :]).resolve() for name in sizes}
    for name, place in places.items():
        if target.resolve() not in place.parents:
            raise JobError(f"the file {name} would land outside {target}")
    transfer = _Transfer(f"fetching {prefix}", sum(sizes.values()))
    for name, place in places.items():
        _get(name, place, transfer)
    return bool(sizes)


def _get(name: str, target: Path, transfer: _Transfer) -> None:
    def save(response: http.client.HTTPResponse) -> None:
        transfer.size, position = transfer.size or response.length or 0, 0
        with _replacing(target) as file:
            while chunk := response.read(_CHUNK):
                position += file.write(chunk)
                transfer.show(position)
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)
        transfer.done += position

    _call("GET", f"files/{quote(name)}", save)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Tasks and replicas share a folder, and none may see half of a file that another is fetching."""
    if path.exists() and not path.is_file():
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".raygate-{os.urandom(6).hex()}.part")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from _files_in(path)
        elif path.is_file():
            yield path
        else:
            _say(f"left out {path}, which is neither a file nor a link to one")


def _put(sources: dict[str, Path], what: str) -> set[str]:
    """Returns the other users whose files it has replaced."""
    transfer = _Transfer(f"storing {what}", sum(path.stat().st_size for path in sources.values()))
    others = set()
    for name, path in sources.items():
        with _Upload(path) as file:
            file.transfer = transfer
            others |= _call("PUT", f"files/{quote(name)}", _previous_writers, file)
            transfer.done += file.tell()
    return others


def _put_folder(name: str, folder: Path, replace: bool) -> set[str]:
    prefix = name.rstrip("/") + "/"
    sources = {prefix + path.relative_to(folder).as_posix(): path for path in _files_in(folder)}
    if not sources:
        raise JobError(f"the folder {folder} holds no files")
    stale = [old for old in list_files(name) if (old == name or old.startswith(prefix)) and old not in sources]
    if name in stale and not replace:
        raise JobError(f"{name} is a file of the project; give the folder another name, or pass replace=True")
    others = _put(sources, prefix)
    if stale and not replace:
        _say(f"{prefix} also keeps {len(stale)} from before, such as {stale[0]}; replace=True removes those")
    for old in stale if replace else ():
        with contextlib.suppress(_Missing):
            others |= _call("DELETE", f"files/{quote(old)}", _previous_writers)
    return others


def _previous_writers(response: http.client.HTTPResponse) -> set[str]:
    response.read()
    return {unquote(user) for user in response.headers.get_all("X-Raygate-Previous-Writer", [])}


def _discard(response: http.client.HTTPResponse) -> None:
    response.read()


def _as_plain(value: Any) -> Any:
    """NumPy's and PyTorch's numbers and arrays."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _call(method: str, path: str, read: Callable[[http.client.HTTPResponse], _T], body: bytes | IO[bytes] = b"") -> _T:
    """Every call may be repeated, so it waits out a restart of the gateway."""
    deadline, failures = time.monotonic() + _PATIENCE, 0
    while True:
        try:
            return _once(method, path, read, body, timeout=_PATIENCE)
        except _Unreachable as error:
            if time.monotonic() > deadline:
                raise
            if not failures:
                _say(f"{error}; trying again for {_PATIENCE} s")
            failures += 1
            time.sleep(min(0.1 * 2**failures, 5))


def _once(
    method: str, path: str, read: Callable[[http.client.HTTPResponse], _T], body: bytes | IO[bytes], timeout: float
) -> _T:
    url, token = os.environ.get("RAYGATE_JOB_URL"), os.environ.get("RAYGATE_JOB_TOKEN")
    if not url or not token:
        raise JobError("raygate_job works only inside a job or an app that a Raygate gateway started")
    size = len(body) if isinstance(body, bytes) else body.seek(0, os.SEEK_END) - body.seek(0)
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json", "Content-Length": str(size)}
    try:
        with contextlib.closing(_connection(url, timeout)) as connection:
            # A refusal can arrive, and the link close, while the body is still being sent.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, f"{urlsplit(url).path.rstrip('/')}/v1/attempt/{path}", body, headers)
            response = connection.getresponse()
            if response.status < 300:
                return read(response)
            detail = response.read().decode(errors="replace")
    except ssl.SSLCertVerificationError as error:
        raise JobError(f"{url} is not trusted: {error.verify_message} Check the gateway's server.public_url") from None
    except (http.client.HTTPException, OSError) as error:
        if getattr(error, "filename", None):
            raise
        raise _Unreachable(f"no answer from {url}, the gateway's server.public_url ({error!r})") from None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        detail = json.loads(detail)["detail"]
    kind = (
        _Unreachable if response.status in _PASSING else {404: _Missing, 413: _TooLarge}.get(response.status, JobError)
    )
    raise kind(detail[:1000])


def _connection(url: str, timeout: float) -> http.client.HTTPConnection:
    parts = urlsplit(url)
    if parts.scheme == "http":
        return http.client.HTTPConnection(parts.netloc, timeout=timeout, blocksize=_CHUNK)
    context = ssl.create_default_context()
    if certificate := os.environ.get("RAYGATE_JOB_CERTIFICATE"):
        context.load_verify_locations(cadata=certificate)
        # The certificate is trusted as it is, even if Python 3.13's strict checks would find fault with it.
        context.verify_flags = ssl.VerifyFlags(context.verify_flags & ~ssl.VERIFY_X509_STRICT | _PARTIAL_CHAIN)
    return http.client.HTTPSConnection(parts.netloc, timeout=timeout, blocksize=_CHUNK, context=context)


def _main(entry_point: str) -> None:
    """Runs a `module:callable` command."""
    module, _, name = entry_point.partition(":")
    function: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    result = function(**arguments())
    if result is not None:
        save_result(result)


if __name__ == "__main__":
    import raygate_job  # The same JobError that the job's own code imports.

    try:
        raygate_job._main(sys.argv[1])
    except raygate_job.JobError as refusal:
        sys.exit(f"raygate_job: {refusal}")
