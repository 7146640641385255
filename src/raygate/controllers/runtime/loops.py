"""The shape of a controller: wake-ups make it quick, and a periodic pass makes it right."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from raygate.domain.backoff import backoff
from raygate.domain.errors import RaygateError
from raygate.services.gateway import Gateway
from raygate.store.db.database import LeaseLost
from raygate.store.db.schema import NewerFormat

log = logging.getLogger(__name__)

RETRY_PAUSE = 1.0
_LONGEST_REST = 0.5
_FLOOD = 5
"""So many passes in a row, each woken before the last had rested, are a flood."""
_REST_IN_FLOOD = 0.025


@contextlib.contextmanager
def log_errors(what: str) -> Iterator[None]:
    """Log a failure and go on, since the next pass starts from what is stored."""
    try:
        yield
    except (LeaseLost, NewerFormat):
        raise
    except ExceptionGroup as failures:
        if failures.subgroup(LeaseLost):
            raise
        log.exception("%s failed", what)
    except RaygateError as error:
        log.warning("%s: %s", what, error)
    except Exception:
        log.exception("%s failed", what)


async def repeat(
    gateway: Gateway, what: str, step: Callable[[], Awaitable[None]], topic: str, every: float, *, vital: bool = False
) -> None:
    with gateway.db.signals.listen(topic) as alarm, gateway.progress.watch(what, every, vital=vital) as passes:
        failures = in_a_row = 0
        while True:
            began, rest = time.monotonic(), RETRY_PAUSE
            failures += 1
            with log_errors(what):
                await step()
                # Under a flood of wake-ups, resting in proportion leaves time for requests.
                rest = min(2 * (time.monotonic() - began), _LONGEST_REST)
                failures = 0
            passes.ended(well=not failures)
            await asyncio.sleep(max(rest, _REST_IN_FLOOD) if in_a_row >= _FLOOD else rest)
            in_a_row = in_a_row + 1 if await alarm.wait(0) else 0
            if not in_a_row:
                await alarm.wait(backoff(failures, RETRY_PAUSE, every) if failures else every)
