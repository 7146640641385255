"""What a client sends besides its token, chiefly to get past a proxy in front of the gateway."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from raygate.sdk.errors import Invalid

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_VALUES = {"header": re.compile(r"([!-~]+([ \t]+[!-~]+)*)?"), "cookie": re.compile(r"[!-:<-~]*")}
_SET_BY_THE_CLIENT = {"content-length", "content-type", "transfer-encoding", "idempotency-key", "x-ray-authorization"}


class ClientSettings(TypedDict, total=False):
    """Connection settings, named as in Ray's job client. Each mapping is merged over that of the saved login."""

    headers: Mapping[str, str] | None
    """Headers for every request. They may include a proxy's own Authorization."""
    cookies: Mapping[str, str] | None
    metadata: Mapping[str, str] | None
    """Metadata for every job. A job's own keys win."""
    verify: bool | str | Path | None
    """Whether to check the gateway's certificate. A path is the same as `ca_file`."""


def checked(kind: str, given: Mapping[str, str] | None) -> dict[str, str]:
    """Validate headers or cookies for HTTP, and return them trimmed. No error quotes a value, which may be secret."""
    if not isinstance(given, Mapping | None):
        raise Invalid(f"{kind}s take names with values")
    pairs = {}
    for name, value in (given or {}).items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise Invalid(f"the name of a {kind} takes only letters, digits and marks such as - and _")
        if not (isinstance(value, str) and _VALUES[kind].fullmatch(value.strip())):
            rule = "on one line" if kind == "header" else "without spaces or semicolons"
            raise Invalid(f"the value of the {kind} {name[:60]} must be ASCII text, {rule}")
        if kind == "header" and name.lower() in _SET_BY_THE_CLIENT:
            raise Invalid(f"the client sets the header {name} itself; leave it out")
        pairs[name.title() if kind == "header" else name] = value.strip()
    return pairs
