"""For code inside a Raygate job: its arguments, its result, its progress and its project's files.

The gateway delivers this module with every job, so it uses the standard library alone, and runs on Python 3.9.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import importlib
import json
import os
import shutil
import ssl
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

__all__ = ["JobError", "arguments", "get_file", "inputs", "list_files", "put_file", "report_progress", "save_result"]

_T = TypeVar("_T")
_PATIENCE = 300  # Seconds, enough for a gateway to restart.
_PASSING = (429, 502, 503, 504)
_CHUNK = 2**20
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
    """Store a JSON value as this job's result. The last call wins."""
    try:
        body = json.dumps(result, allow_nan=False, default=_as_plain).encode()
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


def list_files(prefix: str = "") -> list[str]:
    """The names of the project's files that begin with `prefix`."""
    names: list[str] = []
    cursor = ""
    while cursor is not None:
        page = _call("GET", "files?" + urlencode({"prefix": prefix, "cursor": cursor}), json.load)
        names += [file["name"] for file in page["items"]]
        cursor = page["next_cursor"]
    return names


def get_file(name: str, path: str | os.PathLike[str] | None = None) -> Path:
    """Copy one of the project's files to `path`, by default its own name under the current folder."""
    target = Path(path or name)

    def save(response: http.client.HTTPResponse) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(response, file, _CHUNK)
        if response.length:
            raise http.client.IncompleteRead(b"", response.length)

    _call("GET", f"files/{quote(name)}", save)
    return target


def put_file(name: str, path: str | os.PathLike[str] | None = None) -> None:
    """Store `path`, by default the file of that name under the current folder, as one of the project's files."""
    with Path(path or name).open("rb") as file:
        _call("PUT", f"files/{quote(name)}", _discard, file)


class _Unreachable(JobError):
    pass


class _TooLarge(JobError):
    pass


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
                print(f"raygate_job: {error}; trying again for {_PATIENCE} s", file=sys.stderr, flush=True)
            failures += 1
            time.sleep(min(0.1 * 2**failures, 5))


def _once(
    method: str, path: str, read: Callable[[http.client.HTTPResponse], _T], body: bytes | IO[bytes], timeout: float
) -> _T:
    url, token = os.environ.get("RAYGATE_JOB_URL"), os.environ.get("RAYGATE_JOB_TOKEN")
    if not url or not token:
        raise JobError("raygate_job works only inside a job that a Raygate gateway started")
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
    kind = _Unreachable if response.status in _PASSING else _TooLarge if response.status == 413 else JobError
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
