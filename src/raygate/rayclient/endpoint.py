"""How to reach a Ray cluster."""

import functools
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

    @property
    def trust(self) -> ssl.SSLContext:
        return self.ssl_context or _default_ssl_context()


def streaming_client(endpoint: Endpoint) -> httpx2.AsyncClient:
    """For request bodies of any size, and for WebSockets. Each request names its own timeout."""
    return httpx2.AsyncClient(
        base_url=endpoint.url,
        headers=endpoint.headers,
        auth=endpoint.auth,
        verify=endpoint.trust,
        trust_env=False,
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=8),
    )


def token_header(token: str) -> dict[str, str]:
    # Kubernetes' proxy keeps Authorization for itself, and passes this one.
    return {"X-Ray-Authorization": f"Bearer {token}"}


@functools.cache
def _default_ssl_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
