"""Signing a browser in without typing a token into it."""

from dataclasses import dataclass

from fastapi import APIRouter

from raygate.api.context import TheCaller, TheGateway
from raygate.services.access import sessions

router = APIRouter(tags=["access"])


@dataclass(frozen=True, kw_only=True)
class SignInLink:
    path: str
    """To be put after the gateway's address."""
    expires_in: float


@router.post("/sign-in-links", status_code=201)
async def create_sign_in_link(gateway: TheGateway, caller: TheCaller) -> SignInLink:
    """A link that signs one browser in to the pages, once, with the rights of the caller's token."""
    return SignInLink(path=f"/sign-in/{await sessions.make_link(gateway, caller)}", expires_in=sessions.LINK_SECONDS)
