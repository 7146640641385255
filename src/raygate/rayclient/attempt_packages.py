"""Uploads and frees packages that only one job uses. Ray frees a package when its last job or pin ends."""

from collections.abc import AsyncIterator, Callable

from raygate.rayclient.client import RayClient

_SILENCE_SECONDS = 60


async def put_package(ray: RayClient, name: str, size: int, content: Callable[[], AsyncIterator[bytes]]) -> None:
    """Upload a package to the cluster without pinning it.

    A pin would keep it in the head's memory for ten minutes after its job.
    """
    (await ray.http.upload(f"/api/packages/gcs/{name}", size, content(), silence=_SILENCE_SECONDS)).check()


async def expire_package(ray: RayClient, name: str) -> None:
    """Make Ray free a package that no job has used, by pinning it: Ray frees it when the pin expires."""
    await ray.http.request("GET", f"/api/packages/gcs/{name}")
