"""What a hold needs of controllers: a keeper for the job's folder, and an end."""

import asyncio
import time
from typing import Any

from raygate.controllers.runtime.loops import log_errors
from raygate.domain.jobs.records import Job
from raygate.rayclient.client import RayClient
from raygate.rayclient.companions import keeper
from raygate.services.gateway import Gateway
from raygate.services.jobs.kept_clusters import end_those_due, is_wanted
from raygate.store.jobs import kept_clusters

_INTERVAL = 2.0


async def send_keeper(ray: RayClient, job: Job, submission: dict[str, Any]) -> None:
    """Call it before the job's own submit, since Ray may remove the folder of a job the moment that it ends."""
    if is_wanted(job):
        await ray.submit(keeper(submission))


async def end_in_time(gateway: Gateway) -> None:
    while True:
        await asyncio.sleep(_INTERVAL)
        with log_errors("ending holds"):
            if await gateway.db.read(kept_clusters.due, time.time()):
                await gateway.db.write(end_those_due)
