"""The routes for a project's files."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from raygate.api.context import PageSize, StreamingCaller, TheCaller, TheGateway
from raygate.api.edge import large_body
from raygate.api.v1.paths import FILE_NAME
from raygate.api.v1.writers import name_previous_writer
from raygate.domain.access.callers import Caller
from raygate.domain.jobs.records import Job
from raygate.domain.model import Text
from raygate.domain.views import FileInfo, Page
from raygate.services.files import files
from raygate.services.gateway import Gateway
from raygate.services.isolation.costly import costly

router = APIRouter(prefix="/files", tags=["files"])


@router.get("")
@costly
async def list_files(
    gateway: TheGateway, caller: TheCaller, prefix: Text = "", cursor: Text | None = None, limit: PageSize = 50
) -> Page[FileInfo]:
    """List the project's files whose names start with `prefix`, in order of name."""
    return await files.page(gateway, caller, prefix, cursor, limit)


@router.put(f"/{FILE_NAME}")
async def put_file(
    request: Request, response: Response, gateway: TheGateway, caller: StreamingCaller, name: str
) -> FileInfo:
    """Store the body as a file of the project. It replaces a file of that name, once all of it has arrived.

    If that was another user's, X-Raygate-Previous-Writer names them.
    """
    return await store_body(request, response, gateway, caller, name)


async def store_body(
    request: Request, response: Response, gateway: Gateway, caller: Caller, name: str, job: Job | None = None
) -> FileInfo:
    """Store a request's body as the project's file `name`. `job` is the job that writes it, if one does."""
    content = large_body(request, "the file", gateway.config.limits.file_size)
    stored, other = await files.put(gateway, caller, name, content, job)
    name_previous_writer(response, other)
    return stored


@router.get(f"/{FILE_NAME}", response_class=StreamingResponse)
async def get_file(gateway: TheGateway, caller: StreamingCaller, name: str) -> Response:
    """Download a file of the project."""
    size, content = await files.read(gateway, caller, name)
    headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")


@router.delete(f"/{FILE_NAME}", status_code=204)
async def delete_file(response: Response, gateway: TheGateway, caller: TheCaller, name: str) -> None:
    """Remove a file of the project. If it was another user's, X-Raygate-Previous-Writer names them."""
    name_previous_writer(response, await files.remove(gateway, caller, name))
