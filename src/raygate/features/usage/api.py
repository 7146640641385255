"""The API's routes for usage reports, budgets and stored bytes."""

from typing import Annotated

from fastapi import APIRouter, Query

from raygate.api.context import TheCaller, TheGateway
from raygate.domain.model import Text
from raygate.domain.usage.views import BudgetInfo, StorageUse, UsageReport
from raygate.features.usage import budgets, service
from raygate.services.isolation.costly import costly
from raygate.services.storage import limit

router = APIRouter(tags=["usage"])


@router.get("/usage")
@costly
async def report_usage(
    gateway: TheGateway,
    caller: TheCaller,
    since: Annotated[Text, Query(description="The first day, in UTC: 30d, 2026-11-15 or 2026-11.")] = "30d",
    until: Annotated[Text | None, Query(description="The last day; today by default.")] = None,
    by: Annotated[Text, Query(description="user, project, queue, flavor or a metadata key.")] = "user",
    all_projects: bool = False,
) -> UsageReport:
    return await service.report(gateway, caller, since=since, until=until, by=by, all_projects=all_projects)


@router.get("/usage/budgets")
@costly
async def list_budgets(gateway: TheGateway, caller: TheCaller, all_projects: bool = False) -> list[BudgetInfo]:
    return await budgets.every(gateway, caller, all_projects)


@router.get("/usage/storage")
@costly
async def list_storage_use(gateway: TheGateway, caller: TheCaller, all_projects: bool = False) -> list[StorageUse]:
    return await limit.every(gateway, caller, all_projects)
