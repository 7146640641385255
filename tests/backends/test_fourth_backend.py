"""A back end that the product does not know. Its settings, its planner and its implementation are all in this file."""

from dataclasses import replace
from typing import Literal

import pytest

from raygate.backends.base import BackendFactory
from raygate.domain.capacity.backend_config import register_backends
from raygate.domain.capacity.node_planning import NodePlanner, require
from raygate.domain.capacity.views import NodeInfo
from raygate.domain.errors import Invalid
from raygate.sdk import errors
from tests.support.gateway import log_of, reaches
from tests.support.stand_in_backend import StandInBackend
from tests.support.waiting import until


class RentalPlanner(NodePlanner):
    """A cluster's head is the smallest machine on offer that holds it."""

    def cluster(self):
        cluster, sizes = super().cluster(), self.request.backend.sizes
        if cluster.workers:
            raise Invalid("a rented cluster is one machine")
        require({"cpu": cluster.head["cpu"]}, {"cpu": max(sizes)}, "the largest machine for rent has")
        size = min(size for size in sizes if size >= cluster.head["cpu"])
        return cluster.model_copy(update={"head": cluster.head | {"cpu": size}})


class RentalBackend(StandInBackend):
    """Its machines are clusters of the stand-in Ray."""

    async def observe(self, name, spec, token):
        machine = NodeInfo(name=f"rented-{spec.head['cpu']:g}", group="head", status="Running", host=None)
        return replace(await super().observe(name, spec, token), nodes=[machine])


class RentalConfig(BackendFactory):
    type: Literal["rental"]
    url: str
    control_port: int
    sizes: list[float]
    """The CPUs of each machine on offer."""

    def capacity(self):
        return {"cpu": sum(self.sizes)}

    def planner(self, request):
        return RentalPlanner(request)

    def build(self, context):
        return RentalBackend(self.url, self.control_port)


def register():
    register_backends(RentalConfig)


@pytest.fixture
def renting(start_gateway, stand_in):
    entry = {"type": "rental", "url": stand_in.url, "control_port": stand_in.control_port, "sizes": [4, 16]}
    config = {"backends": {"shop": entry}, "profiles": {"default": {"shared": False, "idle_timeout": 0}}}
    return start_gateway(config, prepare=register).client()


def test_a_job_runs_on_the_cluster_that_it_planned_and_is_charged_for_it(renting, stand_in):
    job = renting.submit("hold; echo rented", cpus=5)
    reaches(job, "running")
    [cluster], [queue] = renting.clusters(), renting.queues()
    assert (cluster.backend, cluster.resources, cluster.nodes[0].name) == ("shop", {"cpu": 16}, "rented-16")
    assert [(quota.resource, quota.used, quota.nominal) for quota in queue.quota] == [("cpu", 16, 20)]

    stand_in.release()
    reaches(job, "succeeded")
    assert log_of(job) == "rented\n"
    until(lambda: not stand_in.clusters(), "the machine to be given back")


def test_a_submit_is_refused_in_its_planners_words_and_by_the_shared_checks(renting):
    for options, words in [
        ({"cpus": 17}, "the largest machine for rent has"),
        ({"workers": 1}, "a rented cluster is one machine"),
        ({"image": "ray"}, "clusters are rental and cannot run the image"),
    ]:
        with pytest.raises(errors.Invalid, match=words):
            renting.submit("true", **options)
