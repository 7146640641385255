"""Ends a request's sandboxed work when its client disconnects."""

from starlette.types import Receive

from raygate.services.isolation import sandbox


def end_sandboxed_work_with(receive: Receive) -> None:
    """End this request's sandboxed work when its client disconnects."""

    async def until_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    sandbox.until_client_leaves.set(until_disconnect)
