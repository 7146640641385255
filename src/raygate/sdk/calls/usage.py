"""The calls for usage, budgets and stored bytes."""

from datetime import date

from raygate.domain.usage.views import BudgetInfo, StorageUse, UsageReport
from raygate.sdk.http.blocking import call
from raygate.sdk.http.transport import Transport, route


class UsageCalls:
    _transport: Transport

    @call
    async def usage(
        self,
        *,
        since: str | date = "30d",
        until: str | date | None = None,
        by: str = "user",
        all_projects: bool = False,
    ) -> UsageReport:
        """Return the hours used and their cost, grouped by user, project, queue, flavor or a metadata key.

        `since` and `until` are the first and the last day in UTC: a date, or a text such as 30d or 2026-11.
        """
        first, last = (f"{day:%Y-%m-%d}" if isinstance(day, date) else day for day in (since, until))
        params = {"since": first, "until": last, "by": by, "all_projects": all_projects}
        return await self._transport.ask(UsageReport, "GET", route("usage"), params=params)

    @call
    async def budgets(self, *, all_projects: bool = False) -> list[BudgetInfo]:
        """Return the project's budget, if it has one, and how much of it is spent."""
        params = {"all_projects": all_projects}
        return await self._transport.ask(list[BudgetInfo], "GET", route("usage", "budgets"), params=params)

    @call
    async def storage_use(self, *, all_projects: bool = False) -> list[StorageUse]:
        """Return the bytes that the gateway stores for the project, and the project's limit."""
        params = {"all_projects": all_projects}
        return await self._transport.ask(list[StorageUse], "GET", route("usage", "storage"), params=params)
