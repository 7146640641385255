"""What a request holds is freed when it ends, and does not wait for the garbage collector."""

import asyncio
import gc
import weakref

from raygate.api.taking_turns import TakingTurns


class Body:
    pass


def test_taking_turns_leaves_no_cycle_behind():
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
        asyncio.run(TakingTurns(app)({"type": "http", "method": "POST"}, receive, send))
        assert not bodies
    finally:
        gc.enable()
