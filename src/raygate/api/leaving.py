"""Noticing that a request's client has left."""

from starlette.types import Receive

from raygate.services.isolation import sandbox


def end_fenced_work_with(receive: Receive) -> None:
    """Make this request's work behind the fence end when its client leaves."""

    async def until_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    sandbox.until_client_leaves.set(until_disconnect)
