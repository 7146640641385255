"""Finishes the offboardings that a crash cut short, or that a request slipped past."""

from functools import partial

from raygate.controllers.runtime.loops import repeat
from raygate.services import users
from raygate.services.gateway import Gateway
from raygate.store.db import signals

_INTERVAL = 5.0


async def run(gateway: Gateway) -> None:
    settle = partial(users.settle_offboardings, gateway)
    await repeat(gateway, "finishing offboardings", settle, signals.TOKENS, every=_INTERVAL)
