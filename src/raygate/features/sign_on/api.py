"""Getting tokens through single sign-on. The bearer is a sign-in's key or an identity token, and never a token."""

from fastapi import APIRouter, Depends, Request

from raygate.api.context import TheGateway, bearer_token
from raygate.domain.access.views import DeviceCode, ShortToken
from raygate.domain.model import Model, Name
from raygate.features.sign_on import exchange, terminals


async def _limit_rate(gateway: TheGateway, request: Request) -> None:
    gateway.access.check_sign_on_rate(request.client.host if request.client else "")


router = APIRouter(prefix="/sso", tags=["access"], dependencies=[Depends(_limit_rate)])


class Exchange(Model):
    project: Name | None = None
    """That of the first grant by default."""


class Renewal(Exchange):
    for_session: bool = False
    """Make it last `sso.session_lifetime`, for a client that cannot renew."""


@router.post("/device-codes", status_code=201)
async def begin_sign_in(gateway: TheGateway) -> DeviceCode:
    """Needs no credentials. The key starts to work once a person has entered the code."""
    return await terminals.begin(gateway)


@router.post("/tokens", status_code=201)
async def renew_token(gateway: TheGateway, request: Request, wish: Renewal) -> ShortToken:
    """The bearer is a sign-in's key. Answers 409 until its code has been entered."""
    return await terminals.renew(gateway, bearer_token(request), wish.project, for_session=wish.for_session)


@router.delete("/tokens", status_code=204)
async def end_sign_in(gateway: TheGateway, request: Request) -> None:
    """The bearer is a sign-in's key. It ends, with all of its tokens."""
    await terminals.end(gateway, bearer_token(request))


@router.post("/exchanges", status_code=201)
async def exchange_identity_token(gateway: TheGateway, request: Request, wish: Exchange) -> ShortToken:
    """The bearer is a CI system's OpenID Connect token."""
    return await exchange.exchange(gateway, bearer_token(request), wish.project)
