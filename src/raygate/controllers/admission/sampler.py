"""Samples the queues periodically, for the charts of their last day."""

import asyncio

from raygate.controllers.runtime.loops import log_errors
from raygate.services.capacity import queue_history
from raygate.services.gateway import Gateway

_INTERVAL = 10.0


async def run(gateway: Gateway) -> None:
    while True:
        with log_errors("sampling the queues"):
            await queue_history.record(gateway)
        await asyncio.sleep(_INTERVAL)
