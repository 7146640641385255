"""The routes that read a job's storage."""

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from raygate.api.context import PageSize, StreamingCaller, TheCaller, TheGateway
from raygate.api.v1.paths import FILE_NAME
from raygate.domain.jobs.storage_views import StoragePage
from raygate.domain.model import Text
from raygate.services.isolation.costly import costly
from raygate.services.storage import storage

router = APIRouter(prefix="/jobs/{job_id}/storage", tags=["storage"])


@router.get("")
@costly
async def list_storage(
    gateway: TheGateway,
    caller: TheCaller,
    job_id: str,
    under: Text = "",
    cursor: Text | None = None,
    limit: PageSize = 50,
) -> StoragePage:
    """List all files, or the file or folder `under`, in order of path. A group's storage is the one its members share.

    Links, special files and whatever else cannot be fetched are in `left_out`, so `items` may be short or empty
    although more pages follow.
    """
    return await storage.page(gateway, caller, job_id, under, cursor, limit)


@router.get(f"/{FILE_NAME}", response_class=StreamingResponse)
async def get_storage_file(gateway: TheGateway, caller: StreamingCaller, job_id: str, name: str) -> Response:
    """Download a file from a job's storage."""
    size, content = await storage.read(gateway, caller, job_id, name)
    headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")
