"""Sums up the usage ledger, and compares each project's cost with its budget."""

import asyncio
from functools import partial

from raygate.controllers.runtime.loops import repeat
from raygate.features.usage import budgets, service
from raygate.services.gateway import Gateway
from raygate.store.db import signals

_SUM_INTERVAL = 60.0
_REVIEW_INTERVAL = 9.0
_REST = 1.0


async def run(gateway: Gateway) -> None:
    async def review() -> None:
        if budgets.configured(gateway.config):
            await service.sum_up(gateway)
            await budgets.review(gateway)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(repeat(gateway, "summing up usage", partial(service.sum_up, gateway), every=_SUM_INTERVAL))
        # Whatever wakes admission may also have changed a budget, or what is spent of it.
        tasks.create_task(repeat(gateway, "budgets", review, signals.ADMISSION, every=_REVIEW_INTERVAL, rest=_REST))
