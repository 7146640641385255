"""The plug-in for raygate://QUEUE addresses, for which Ray's job client imports `raygate` and calls it."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from raygate.sdk.login.gateway import find_gateway
from raygate.sdk.login.oidc import for_rays_clients


@dataclass
class _ClusterInfo:
    """The fields that Ray's job client reads of its own `ClusterInfo`."""

    address: str
    cookies: dict[str, Any] | None
    metadata: dict[str, Any] | None
    headers: dict[str, Any] = field(repr=False)


def get_job_submission_client_cluster_info(
    queue: str,
    *,
    cookies: dict[str, Any] | None = None,
    metadata: dict[str, Any] | None = None,
    headers: dict[str, Any] | None = None,
    **_: object,
) -> _ClusterInfo:
    """Return the URL and headers for raygate://QUEUE, or for the default queue when QUEUE is ".".

    A bare raygate:// cannot work: Ray strips its slashes, and never calls this.
    """
    gateway, _made = for_rays_clients(find_gateway())
    address = gateway.address if queue in ("", ".") else f"{gateway.address}/q/{quote(queue, safe='')}"
    given = {name.title(): value for name, value in (headers or {}).items()}
    headers = gateway.headers | {gateway.token_header: f"Bearer {gateway.token}"} | given
    return _ClusterInfo(address, gateway.cookies | (cookies or {}), gateway.metadata | (metadata or {}), headers)
