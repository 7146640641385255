"""How to reach a Ray cluster."""

import ssl
from dataclasses import dataclass, field

import httpx2


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    url: str
    """Its dashboard, with no trailing slash."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    ssl_context: ssl.SSLContext | None = field(default=None, compare=False)
    auth: httpx2.Auth | None = field(default=None, compare=False, repr=False)
    """Credentials for a proxy in front of it, such as Kubernetes' API server."""


def token_header(token: str) -> dict[str, str]:
    # Kubernetes' proxy keeps Authorization for itself, and passes this one.
    return {"X-Ray-Authorization": f"Bearer {token}"}
