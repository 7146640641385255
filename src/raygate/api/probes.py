"""The only routes that need no token."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from raygate.api.context import TheGateway
from raygate.services import health

router = APIRouter(include_in_schema=False, default_response_class=PlainTextResponse)


@router.get("/healthz")
async def alive() -> str:
    return "ok"


@router.get("/readyz")
async def ready(gateway: TheGateway) -> str:
    await health.check(gateway)
    return "ok"
