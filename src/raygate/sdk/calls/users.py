"""The calls for users and their projects."""

from raygate.domain.access.views import Offboarding, ProjectInfo, UserInfo
from raygate.sdk.http.blocking import call
from raygate.sdk.http.transport import Transport, route


class UserCalls:
    _transport: Transport

    @call
    async def projects(self) -> list[ProjectInfo]:
        """Return the projects in which you may act."""
        return await self._transport.ask(list[ProjectInfo], "GET", route("projects"))

    @call
    async def users(self, *, all_projects: bool = False) -> list[UserInfo]:
        """Return the project's users, or with `all_projects` those of every project."""
        return await self._transport.ask(list[UserInfo], "GET", route("users"), params={"all_projects": all_projects})

    @call
    async def offboard_user(self, user: str, *, only: str | None = None, dry_run: bool = False) -> Offboarding:
        """End a user's tokens, sign-ins, jobs, schedules and personal secrets, in all projects or in `only`."""
        body = {"only": only, "dry_run": dry_run}
        return await self._transport.ask(Offboarding, "PUT", route("users", user, "offboarding"), json=body)

    @call
    async def restore_user(self, user: str) -> None:
        """Let an offboarded user sign in and be given tokens again."""
        await self._transport.send("DELETE", route("users", user, "offboarding"))

    @call
    async def sign_out_user(self, user: str) -> None:
        """End a person's sign-ins in all browsers and terminals."""
        await self._transport.send("DELETE", route("users", user, "sign-ins"))
