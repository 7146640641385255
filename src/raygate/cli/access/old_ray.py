"""Supports `raygate env` for a Ray before 2.52, which reads neither RAY_API_SERVER_ADDRESS nor RAY_AUTH_TOKEN."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from raygate.domain.errors import Invalid

_FIRST_WITH_TOKENS = (2, 52)
_TOKEN_HEADER = "X-Ray-Authorization"  # Leaves Authorization to a proxy in front of the gateway.
# `ray --version` takes seconds. The current folder is taken off the path, so that no module in it is run.
_PRINT_VERSION = "import sys; del sys.path[0]; from importlib.metadata import version; print(version('ray'))"

# An old `ray job` reads only RAY_ADDRESS, and exporting an HTTP address under that name would break ray.init().
SHELL_FUNCTION = """\
ray() {
  if [ "${1-}" = job ] && [ -n "${RAY_API_SERVER_ADDRESS-}" ]; then
    RAY_ADDRESS="$RAY_API_SERVER_ADDRESS" command ray "$@";
  else
    command ray "$@";
  fi;
}"""


def version_on_path() -> str | None:
    """Return the version of the `ray` command on PATH if it is older than 2.52, and otherwise None."""
    if not (ray := shutil.which("ray")):
        return None
    beside_it_first = os.pathsep.join([str(Path(ray).resolve().parent), *os.get_exec_path()])
    if not (python := shutil.which("python3", path=beside_it_first)):
        return None
    version = subprocess.run([python, "-c", _PRINT_VERSION], capture_output=True, text=True).stdout.strip()
    parts = re.match(r"(\d+)\.(\d+)", version)
    return version if parts and (int(parts[1]), int(parts[2])) < _FIRST_WITH_TOKENS else None


def headers_hold_a_token() -> bool:
    """Return whether RAY_JOB_HEADERS already has a token, which any Ray would send in place of RAY_AUTH_TOKEN."""
    return _TOKEN_HEADER in os.environ.get("RAY_JOB_HEADERS", "")


def job_headers(token: str, for_proxy: dict[str, str]) -> str:
    """Return a new value for RAY_JOB_HEADERS: its current headers, those for a proxy, and the token."""
    try:
        return json.dumps(
            json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}") | for_proxy | {_TOKEN_HEADER: f"Bearer {token}"}
        )
    except (ValueError, TypeError):
        raise Invalid("RAY_JOB_HEADERS does not hold a JSON object; correct it or unset it") from None
