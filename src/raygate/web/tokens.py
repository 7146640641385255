"""Tokens, for admins."""

from fastapi import Response

from raygate.domain.errors import Invalid
from raygate.domain.model import Text
from raygate.domain.states import Role
from raygate.domain.views import TokenInfo
from raygate.services.access import tokens
from raygate.web.edge import page_router
from raygate.web.visit import TheVisit, Visit

router = page_router()


@router.get("/tokens")
async def list_tokens(visit: TheVisit) -> Response:
    return await _page(visit, {})


@router.post("/tokens")
async def create_token(visit: TheVisit) -> Response:
    """Answers with the page itself, since the token must not pass through an address."""
    form = {name: value.strip() for name, value in (await visit.form()).items()}
    try:
        made = await tokens.create(visit.gateway, visit.caller, tokens.TokenRequest.parse(form))
    except Invalid as mistake:
        return await _page(visit, form, problem=str(mistake))
    return await _page(visit, {}, made=made)


@router.post("/tokens/{token_id}/revoke")
async def revoke_token(visit: TheVisit, token_id: Text) -> Response:
    await tokens.revoke(visit.gateway, visit.caller, token_id)
    return visit.go_to("/tokens")


async def _page(visit: Visit, form: dict[str, str], problem: str = "", made: TokenInfo | None = None) -> Response:
    return visit.page(
        "tokens.html",
        400 if problem else 200,
        tokens=await tokens.every(visit.gateway, visit.caller, all_projects=visit.may("operator")),
        roles=[role for role in Role if visit.may(role)],
        form=form,
        problem=problem,
        made=made,
    )
