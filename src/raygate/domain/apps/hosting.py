"""What marks the job that holds the cluster of a project's apps, and what keeps it from being preempted."""

from raygate.domain.config import Config
from raygate.domain.jobs.records import Job
from raygate.domain.jobs.specs import JobSpec

COMMAND = "echo This job holds the cluster for Serve apps. It ends when the last app is removed.; sleep 2000000000"
_HIGHEST_PRIORITY = 10**9


def is_hosting(spec: JobSpec) -> bool:
    return spec.command == COMMAND


def priority_once_admitted(config: Config, job: Job) -> int:
    """Apps that were given no priority wait their turn, and then hold their cluster at the project's highest."""
    if not is_hosting(job.spec) or "priority" in job.submitted or job.project not in config.projects:
        return job.priority
    cap = config.projects[job.project].max_priority
    return _HIGHEST_PRIORITY if cap is None else cap
