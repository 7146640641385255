"""The limit on what the gateway keeps for a project."""

from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass

from raygate.domain.callers import Caller
from raygate.domain.errors import TooLarge
from raygate.domain.quantities import format_bytes
from raygate.domain.usage_views import StorageUse
from raygate.services.gateway import Gateway
from raygate.store import stored_bytes
from raygate.store.database import Tx


@dataclass(frozen=True)
class Room:
    """What an upload may still add to a project."""

    project: str
    use: StorageUse | None
    """As the upload began. None if there is no limit."""
    replaced: int = 0
    """The bytes that the upload frees."""

    def check(self, size: int) -> None:
        if self.use:
            _refuse_if_over(self.use, size - self.replaced)

    async def within(self, content: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """The content, up to the chunk that no longer fits."""
        size = 0
        async for chunk in content:
            size += len(chunk)
            self.check(size)
            yield chunk

    def confirm(self, tx: Tx, size: int) -> None:
        """Check again before the upload's row is stored, since other uploads may have finished meanwhile."""
        if self.use:
            stored_bytes.lock(tx, self.project)
            # Logs are slow to add up, and grow regardless of the limit.
            parts = self.use.parts | stored_bytes.of_uploads(tx, self.project)
            _refuse_if_over(_use(self.project, self.use.limit, parts), size - self.replaced)


async def room(gateway: Gateway, project: str, replaced: int = 0) -> Room:
    limit = _limit(gateway, project)
    return Room(project, None if limit is None else await gateway.db.read(measure, project, limit), replaced)


async def every(gateway: Gateway, caller: Caller, all_projects: bool) -> list[StorageUse]:
    projects = [caller.project] if caller.scope(all_projects) else gateway.config.projects
    return [await gateway.db.read(measure, project, _limit(gateway, project)) for project in projects]


def measure(tx: Tx, project: str, limit: int | None) -> StorageUse:
    return _use(project, limit, stored_bytes.of_uploads(tx, project) | {"logs": stored_bytes.of_logs(tx, project)})


def _limit(gateway: Gateway, project: str) -> int | None:
    settings = gateway.config.projects.get(project)
    return settings.storage_limit if settings else None


def _use(project: str, limit: int | None, parts: dict[str, int]) -> StorageUse:
    return StorageUse(project=project, limit=limit, used=sum(parts.values()), parts=parts)


def _refuse_if_over(use: StorageUse, growth: int) -> None:
    if use.limit is not None and growth > 0 and use.used + growth > use.limit:
        parts = ", ".join(f"{format_bytes(size)} of {kind}" for kind, size in use.parts.items())
        raise TooLarge(
            f"this would take project {use.project} past its storage limit of {format_bytes(use.limit)}; it keeps "
            f"{parts}. Make room with `raygate file rm` or `raygate rm`, or ask an operator to raise `storage_limit`"
        )
