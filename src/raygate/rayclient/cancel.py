"""Cancels a job that Ray has not started yet.

Ray's own stop leaves a pending job pending, and starts its command before killing it. So a shell guard (`_GUARD`) runs
before every command, and a second, tiny job does the cancelling. Ray creates that job's log file as it accepts it,
beside the first job's log, and the guard exits if it finds the file. The tiny job then kills the first one's
supervisor, so that nobody waits for an install to finish. Where the guard cannot see the file (no /proc, or a driver on
a worker node), Ray's stop still ends the command as it begins.

The guard also lets each submission id run only once on a node. Ray forgets the id of a deleted job, and would run a
copy of its submit that a proxy had delayed.
"""

import shlex

from raygate.rayclient.client import RayClient

GUARD_EXIT_CODE = 113
"""The guard's exit code. It is a rare one, so that it can be told from the command's own."""
# Ray names a job's logger after its id. With a dot here, the tiny job's lines would also reach the first job's log.
CANCEL_SUFFIX = "-cancel"
_GUARD = (
    f'if (log=$(readlink /proc/$$/fd/1) || exit; [ -e "${{log%.log}}{CANCEL_SUFFIX}.log" ] || [ -e "$log.began" ] || '
    f'{{ : >"$log.began"; false; }}) 2>/dev/null; then exit {GUARD_EXIT_CODE}; fi; '
)
_KILL_SUPERVISOR = (
    "import ray, sys; ray.init(log_to_driver=False); "
    "ray.kill(ray.get_actor('_ray_internal_job_actor_' + sys.argv[1], 'SUPERVISOR_ACTOR_RAY_NAMESPACE'))"
)


def guarded(command: str) -> str:
    """Return the command behind the shell guard, which exits if the job was cancelled or has already run."""
    return _GUARD + command


async def cancel(ray: RayClient, submission_id: str) -> None:
    """Cancel a pending Ray job by submitting its cancelling job. This works even before the job's submit arrives."""
    entrypoint = shlex.join(["python", "-c", _KILL_SUPERVISOR, submission_id])
    await ray.submit({"submission_id": submission_id + CANCEL_SUFFIX, "entrypoint": entrypoint})
