"""Sums up the usage ledger, and holds each project's spending against its budget."""

import asyncio

from raygate.controllers.loops import surviving
from raygate.services.gateway import Gateway
from raygate.services.usage import budgets, reports
from raygate.store import signals

SUM_INTERVAL = 60.0
REVIEW_INTERVAL = 10.0
_REST = 1.0


async def run(gateway: Gateway) -> None:
    # Whatever brings a pass of admission may also have changed a budget, or what is spent of it.
    with gateway.db.signals.listen(signals.ADMISSION) as alarm:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_keep_summing(gateway))
            while True:
                if has_budgets := bool(budgets.configured(gateway.config)):
                    with surviving("reviewing the budgets"):
                        await reports.sum_up(gateway)
                        await budgets.review(gateway)
                await asyncio.sleep(_REST)
                await alarm.wait(REVIEW_INTERVAL - _REST if has_budgets else None)


async def _keep_summing(gateway: Gateway) -> None:
    while True:
        with surviving("summing up usage"):
            await reports.sum_up(gateway)
        await asyncio.sleep(SUM_INTERVAL)
