"""The routes for users and their projects."""

from fastapi import APIRouter

from raygate.api.context import TheCaller, TheGateway
from raygate.domain.access.views import Offboarding, ProjectInfo, UserInfo
from raygate.domain.model import Model, Name, ShortText
from raygate.services import users
from raygate.services.isolation.costly import costly

router = APIRouter(tags=["access"])


class OffboardingRequest(Model):
    only: Name | None = None
    """The one project to offboard the user from. By default all projects, which only an operator may do."""
    dry_run: bool = False


@router.get("/projects")
@costly
async def list_projects(gateway: TheGateway, caller: TheCaller) -> list[ProjectInfo]:
    """List the projects in which the caller may act."""
    return users.projects_of(gateway, caller)


@router.get("/users")
@costly
async def list_users(gateway: TheGateway, caller: TheCaller, all_projects: bool = False) -> list[UserInfo]:
    """List the users who have a token, or who have signed in and have a grant."""
    return await users.every(gateway, caller, all_projects)


@router.put("/users/{user}/offboarding")
async def offboard_user(
    gateway: TheGateway, caller: TheCaller, user: ShortText, request: OffboardingRequest
) -> Offboarding:
    """End a user's tokens, sign-ins, jobs, schedules and personal secrets, and bar the name until it is restored."""
    return await users.offboard(gateway, caller, user, request.only, dry_run=request.dry_run)


@router.delete("/users/{user}/offboarding", status_code=204)
async def restore_user(gateway: TheGateway, caller: TheCaller, user: ShortText) -> None:
    """Let an offboarded user sign in and be given tokens again."""
    await users.restore(gateway, caller, user)


@router.delete("/users/{user}/sign-ins", status_code=204)
async def sign_user_out(gateway: TheGateway, caller: TheCaller, user: ShortText) -> None:
    """End a user's sign-ins in all browsers and terminals. Their jobs go on."""
    await users.sign_out(gateway, caller, user)
