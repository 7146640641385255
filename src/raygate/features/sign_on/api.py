"""The API's routes that give out tokens through single sign-on. Their bearer is a key or an identity token."""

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
    """The project to act in. By default, that of the first grant."""


class Renewal(Exchange):
    for_session: bool = False
    """Make the token last `sso.session_lifetime`, for a client that cannot renew."""


@router.post("/device-codes", status_code=201)
async def begin_sign_in(gateway: TheGateway) -> DeviceCode:
    """Begin a terminal's sign-in, without credentials. The key works once a person has entered the code."""
    return await terminals.begin(gateway)


@router.post("/tokens", status_code=201)
async def renew_token(gateway: TheGateway, request: Request, body: Renewal) -> ShortToken:
    """Return a new token for the sign-in whose key is the bearer. Answers 409 until its code has been entered."""
    return await terminals.renew(gateway, bearer_token(request), body.project, for_session=body.for_session)


@router.delete("/tokens", status_code=204)
async def end_sign_in(gateway: TheGateway, request: Request) -> None:
    """End the sign-in whose key is the bearer, and revoke all of its tokens."""
    await terminals.end(gateway, bearer_token(request))


@router.post("/exchanges", status_code=201)
async def exchange_identity_token(gateway: TheGateway, request: Request, body: Exchange) -> ShortToken:
    """Return a token in exchange for the bearer, which is a CI system's OpenID Connect token."""
    return await exchange.exchange(gateway, bearer_token(request), body.project)
