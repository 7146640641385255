"""Companions: Ray jobs that share an attempt's runtime_env, and so its folder.

They are the keeper, which preserves that folder on a kept cluster, and the commands of `exec`. Their submission ids
begin with the attempt's, which tells the sweep of stray jobs how long they may run.
"""

import re
from typing import Any

from raygate.domain.names import random_name
from raygate.rayclient.cancel import guarded
from raygate.rayclient.client import RayClient, RayJob
from raygate.rayclient.driver_log import with_log_writer
from raygate.rayclient.versions import Feature

_SUFFIX = re.compile(r"-(keeper|exec-\w+)$")
_SLEEP = "sleep 2000000000"
# Ray keeps a driver's runtime_env on every node, and not only on the driver's own.
_SLEEP_AS_DRIVER = "python -c 'import ray, time; ray.init(log_to_driver=False); time.sleep(2e9)'"


def attempt_of(submission_id: str) -> str:
    """Return the submission id of the attempt that a companion belongs to. Any other id is returned as it is."""
    return _SUFFIX.sub("", submission_id)


def keeper(submission: dict[str, Any]) -> dict[str, Any]:
    """Return the submit body of a job that only sleeps, so that Ray keeps the folder of the job in `submission`."""
    may_leave_the_head = any(field.startswith("entrypoint_") for field in submission)
    return {
        "submission_id": f"{submission['submission_id']}-keeper",
        "entrypoint": guarded(_SLEEP_AS_DRIVER if may_leave_the_head else _SLEEP),
        "runtime_env": submission["runtime_env"],
    }


async def command_beside(ray: RayClient, job: RayJob, command: str) -> dict[str, Any]:
    """Return the submit body that runs `command` on the node of a job's driver, with that job's runtime_env."""
    body = {
        "submission_id": f"{job.record['submission_id']}-exec-{random_name(8)}",
        "entrypoint": guarded(command),
        "runtime_env": job.record["runtime_env"],
    }
    nodes = await ray.state("nodes", node_id=job.node) if job.node else []
    if worker := next((node for node in nodes if node.get("is_head_node") is False), None):
        if (await ray.version()).has(Feature.LABEL_SELECTOR):
            body["entrypoint_label_selector"] = {"ray.io/node-id": job.node}
        else:
            body["entrypoint_resources"] = {f"node:{worker['node_ip']}": 0.001}
    return with_log_writer(body)
