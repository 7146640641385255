"""The route that makes links which sign a browser in, so that no token is typed into it."""

from dataclasses import dataclass

from fastapi import APIRouter

from raygate.api.context import TheCaller, TheGateway
from raygate.services.access import sessions

router = APIRouter(tags=["access"])


@dataclass(frozen=True, kw_only=True)
class SignInLink:
    path: str
    """The link's path, to be put after the gateway's address."""
    expires_in: float


@router.post("/sign-in-links", status_code=201)
async def create_sign_in_link(gateway: TheGateway, caller: TheCaller) -> SignInLink:
    """Create a link that signs one browser in to the web UI, once, with the rights of the caller's token."""
    return SignInLink(path=f"/sign-in/{await sessions.make_link(gateway, caller)}", expires_in=sessions.LINK_SECONDS)
