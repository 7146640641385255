"""Stopping Ray jobs that still run though their attempts have ended."""

from raygate.rayclient.cancel import cancel
from raygate.rayclient.client import RayClient, RayJob
from raygate.services.gateway import Gateway
from raygate.store import attempts


async def stop_given_up(gateway: Gateway, backend: str, ray: RayClient) -> bool:
    """An attached cluster that was given up for lost may come back with our old jobs. True while any is left."""
    flavors = [name for name, flavor in gateway.config.flavors.items() if flavor.backend == backend]
    running = False
    for attempt in await gateway.db.read(attempts.given_up, flavors):
        if (job := await ray.job(attempt.submission_id)) and not job.ended:
            await stop(ray, attempt.submission_id, job)
            running = True
        else:
            await gateway.db.write(attempts.change, attempt, may_be_running=None)
    return running


async def stop(ray: RayClient, submission_id: str, job: RayJob) -> None:
    if job.node is None:
        await cancel(ray, submission_id)
    await ray.stop(submission_id)
