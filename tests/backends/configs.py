from raygate.domain.capacity.backend_config import Machine
from raygate.domain.capacity.placement import place
from raygate.domain.configuration.loading import load_config
from raygate.domain.jobs.specs import JobSpec

MACHINE = Machine(cpu=2, memory=2**31, gpus=(), python="3.11")


def configure(**sections):
    return load_config(sections, MACHINE)


def cluster_spec(config, project="default", **job):
    """The cluster that a job would get on its first flavor."""
    placement = place(config, JobSpec.parse({"command": "true", **job}), project, project)
    return next(iter(placement.options.values())).cluster
