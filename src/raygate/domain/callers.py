"""Who is asking."""

from dataclasses import dataclass

from raygate.domain.errors import Forbidden
from raygate.domain.states import Role


@dataclass(frozen=True, kw_only=True)
class Caller:
    token_id: str
    user: str
    project: str
    """The project in which it acts. Only an operator can choose."""
    role: Role

    def require(self, role: Role, action: str) -> None:
        if not self.role.covers(role):
            raise Forbidden(f"to {action} takes the {role} role, and this token has the {self.role} role")

    def scope(self, all_projects: bool) -> str | None:
        """The project to list, or None for all."""
        if not all_projects:
            return self.project
        self.require(Role.OPERATOR, "list all projects")
        return None
