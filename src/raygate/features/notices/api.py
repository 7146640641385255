"""The API's routes for channels and their deliveries."""

from fastapi import APIRouter

from raygate.api.context import PageSize, TheCaller, TheGateway
from raygate.domain.model import Name
from raygate.domain.notices.channels import ChannelRequest
from raygate.domain.notices.views import ChannelInfo, DeliveryInfo
from raygate.domain.views import Page
from raygate.features.notices import service
from raygate.services.isolation.costly import costly

router = APIRouter(tags=["channels"])


@router.get("/channels")
@costly
async def list_channels(gateway: TheGateway, caller: TheCaller) -> list[ChannelInfo]:
    return await service.every(gateway, caller)


@router.put("/channels/{name}")
async def set_channel(gateway: TheGateway, caller: TheCaller, name: Name, request: ChannelRequest) -> ChannelInfo:
    """Add or change a channel. The answer has a webhook's signing secret."""
    return await service.put(gateway, caller, name, request)


@router.delete("/channels/{name}", status_code=204)
async def delete_channel(gateway: TheGateway, caller: TheCaller, name: Name) -> None:
    await service.remove(gateway, caller, name)


@router.post("/channels/{name}/test")
async def test_channel(gateway: TheGateway, caller: TheCaller, name: Name) -> DeliveryInfo:
    """Send a test notice to a channel at once. The answer's `state` says whether it arrived."""
    return await service.test(gateway, caller, name)


@router.get("/channels/{name}/deliveries")
@costly
async def list_deliveries(
    gateway: TheGateway, caller: TheCaller, name: Name, cursor: str | None = None, limit: PageSize = 50
) -> Page[DeliveryInfo]:
    """List a channel's deliveries, newest first."""
    return await service.delivery_page(gateway, caller, name, cursor, limit)
