"""Sums up the usage ledger, and holds each project's use against its budget and its storage limit."""

import asyncio
import time

from raygate.controllers.runtime.loops import log_errors
from raygate.features.usage import budgets, service
from raygate.services.gateway import Gateway
from raygate.services.storage import limit as storage_limit
from raygate.services.storage import sizes
from raygate.store.db import signals

SUM_INTERVAL = 60.0
REVIEW_INTERVAL = 10.0
MEASURE_INTERVAL = 60.0
_REST = 1.0


async def run(gateway: Gateway) -> None:
    async with asyncio.TaskGroup() as tasks:
        for loop in (_keep_summing, _watch_budgets, _watch_storage):
            tasks.create_task(loop(gateway))


async def _keep_summing(gateway: Gateway) -> None:
    while True:
        with log_errors("summing up usage"):
            await service.sum_up(gateway)
        await asyncio.sleep(SUM_INTERVAL)


async def _watch_budgets(gateway: Gateway) -> None:
    # Whatever brings a pass of admission may also have changed a budget, or what is spent of it.
    with gateway.db.signals.listen(signals.ADMISSION) as alarm:
        while True:
            if has_budgets := bool(budgets.configured(gateway.config)):
                with log_errors("reviewing the budgets"):
                    await service.sum_up(gateway)
                    await budgets.review(gateway)
            await asyncio.sleep(_REST)
            await alarm.wait(REVIEW_INTERVAL - _REST if has_budgets else None)


async def _watch_storage(gateway: Gateway) -> None:
    # A clean-up follows each removal, and each change of the configuration.
    with gateway.db.signals.listen(signals.CLEANUP) as alarm:
        while True:
            began, limits = time.monotonic(), storage_limit.limits(gateway.config)
            for project, limit in limits.items():
                with log_errors(f"measuring the storage of project {project}"):
                    await sizes.measure_jobs(gateway, project)
                    await sizes.store_total(gateway, project, limit)
            await asyncio.sleep(max(_REST, 4 * (time.monotonic() - began)))
            await alarm.wait(MEASURE_INTERVAL if limits else None)
