"""The route for the stream of events."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query

from raygate.api.context import PageSize, StreamingCaller, TheGateway
from raygate.domain.errors import Unavailable
from raygate.domain.views import Event, Page
from raygate.services.jobs import events

router = APIRouter(tags=["events"])


@router.get("/events")
async def read_events(
    gateway: TheGateway,
    caller: StreamingCaller,
    after: Annotated[str | None, Query(description="The cursor of the last event that was read.")] = None,
    wait: Annotated[int, Query(ge=0, le=30, description="Seconds to wait for an event, if there is none yet.")] = 0,
    all_projects: bool = False,
    limit: PageSize = 200,
) -> Page[Event]:
    """List the project's events, oldest first, with none left out. `next_cursor` is set if more can be read now.

    The answer is 409 if the stream can no longer be continued from that cursor.
    """
    try:
        return await events.page(gateway, caller.scope(all_projects), after, limit, wait)
    except asyncio.CancelledError:
        # No answer has begun, so the client can be told to come back.
        raise Unavailable("the gateway is stopping, or this token has ended; try again") from None
