"""The gateway holds no memory that it has no use for."""

import asyncio
import gc
import json
import re
import weakref
from types import SimpleNamespace

from raygate.api.app import create_app
from raygate.api.limiting import ConcurrencyMiddleware
from raygate.domain.config import Config
from raygate.server.features import FEATURES


class Body:
    pass


def test_no_field_has_a_pattern_that_counts_unicode_letters():
    """Pydantic compiles a copy of the whole class for each count, which takes megabytes."""
    schemas = json.dumps(
        [Config.model_json_schema(), create_app(SimpleNamespace(config=Config(), features=FEATURES)).openapi()]
    )
    patterns = re.findall(r'"pattern": "(.*?)"', schemas)
    assert patterns and not [pattern for pattern in patterns if re.search(r"\\w.*\{\d", pattern)]


def test_the_concurrency_limits_leave_no_cycle_behind():
    """What a request holds is freed when it ends, and does not wait for the garbage collector."""
    bodies = weakref.WeakSet()

    async def app(scope, receive, send):
        await receive()
        scope["body"] = body = Body()
        bodies.add(body)
        await send({"type": "http.response.body", "body": b"done"})

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    async def send(_):
        assert len(bodies) == 1

    gc.disable()
    try:
        asyncio.run(ConcurrencyMiddleware(app)({"type": "http", "method": "POST"}, receive, send))
        assert not bodies
    finally:
        gc.enable()
