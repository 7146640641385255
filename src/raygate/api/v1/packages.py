"""Uploaded code."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from raygate.api.context import StreamingCaller, TheCaller, TheGateway
from raygate.api.edge import large_body
from raygate.domain.errors import NotFound
from raygate.domain.model import ShortText
from raygate.services.environments import packages, patches
from raygate.services.isolation.costly import costly

router = APIRouter(tags=["jobs"])


@router.head("/packages/{name}", response_class=Response)
async def check_package(gateway: TheGateway, caller: TheCaller, name: str) -> None:
    """200 if the upload can be skipped."""
    if not await packages.exists(gateway, caller, name):
        raise NotFound(f"there is no package {name}")


@router.put("/packages/{name}", status_code=204)
async def put_package(request: Request, gateway: TheGateway, caller: StreamingCaller, name: str) -> None:
    """The body is the archive. A job refers to it as gcs://NAME."""
    await packages.put(gateway, caller, name, large_body(request, "the package", gateway.config.limits.package_size))


@router.post("/package-searches")
@costly
async def search_packages(request: Request, gateway: TheGateway, caller: StreamingCaller) -> patches.Found:
    """Which files a patch must hold. The body is {"files": [ID, ...]}, where an id is the first 16 hex digits of a
    file's SHA-256. Only the project's own packages are searched, and nothing is stored.
    """
    return await patches.search(gateway, caller, large_body(request, "the list of files", patches.SEARCH_LIMIT))


@router.put("/packages/{name}/patch", status_code=204)
async def put_patch(
    request: Request,
    gateway: TheGateway,
    caller: StreamingCaller,
    name: str,
    base: Annotated[list[ShortText], Query(default_factory=list, max_length=patches.MOST_BASES)],
) -> None:
    """Make a package of the files of the bases and of the body, which is a zip. Its member `manifest` lists the
    package's files, each as a line of JSON: [name, executable, id]. The name must be the one that follows from them.
    On 409, upload the whole package.
    """
    content = large_body(request, "the patch", gateway.config.limits.package_size)
    await patches.put(gateway, caller, name, base, content)
