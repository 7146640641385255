"""A project's files."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from raygate.api.context import PageSize, StreamingCaller, TheCaller, TheGateway
from raygate.api.edge import large_body
from raygate.domain.model import Text
from raygate.domain.views import FileInfo, Page
from raygate.services.programs import files

router = APIRouter(prefix="/files", tags=["files"])


@router.get("")
async def list_files(
    gateway: TheGateway, caller: TheCaller, prefix: Text = "", cursor: Text | None = None, limit: PageSize = 50
) -> Page[FileInfo]:
    """By name."""
    return await files.page(gateway, caller, prefix, cursor, limit)


@router.put("/{name:path}")
async def put_file(request: Request, gateway: TheGateway, caller: StreamingCaller, name: str) -> FileInfo:
    """The body is the content. It replaces a file of that name, once all of it has arrived."""
    return await files.put(gateway, caller, name, large_body(request, "the file", gateway.config.limits.file_size))


@router.get("/{name:path}", response_class=StreamingResponse)
async def get_file(gateway: TheGateway, caller: StreamingCaller, name: str) -> Response:
    size, content = await files.read(gateway, caller, name)
    headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")


@router.delete("/{name:path}", status_code=204)
async def delete_file(gateway: TheGateway, caller: TheCaller, name: str) -> None:
    await files.remove(gateway, caller, name)
