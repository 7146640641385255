"""The routes that upload packages of code."""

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
    """Answer 200 if the project has this package, so that its upload can be skipped, and otherwise 404."""
    if not await packages.exists(gateway, caller, name):
        raise NotFound(f"there is no package {name}")


@router.put("/packages/{name}", status_code=204)
async def put_package(request: Request, gateway: TheGateway, caller: StreamingCaller, name: str) -> None:
    """Store the body, which is an archive, as a package. A job refers to it as gcs://NAME."""
    await packages.put(gateway, caller, name, large_body(request, "the package", gateway.config.limits.package_size))


@router.post("/package-searches")
@costly
async def search_packages(request: Request, gateway: TheGateway, caller: StreamingCaller) -> patches.Found:
    """Find the stored packages that a patch can build on, and the files that the patch must still contain.

    The body is {"files": [ID, ...]}, where an id is the first 16 hex digits of a file's SHA-256. Only the project's own
    packages are searched, and nothing is stored.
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
    """Make a package from the files of the `base` packages and of the body, which is a zip.

    The zip's member `manifest` lists the package's files, each as a line of JSON: [name, executable, id]. The package's
    name must be the one that follows from them. On 409, upload the whole package.
    """
    content = large_body(request, "the patch", gateway.config.limits.package_size)
    await patches.put(gateway, caller, name, base, content)
