"""What every back end must do, on a real Ray. A subclass supplies the fixture `site`."""

import asyncio
import io
import secrets
import time
import zipfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import pytest

from raygate.backends.base import Backend
from raygate.domain.capacity.cluster_findings import Phase
from raygate.domain.capacity.clusters import ClusterSpec
from raygate.domain.names import random_name
from raygate.rayclient.client import RayClient
from raygate.rayclient.errors import RayUnreachable

PATIENCE = 300


@dataclass
class Site:
    connect: Callable[[], Backend]
    """A new back end each time, as a restarted gateway has."""
    spec: ClusterSpec


@dataclass
class Cluster:
    """Drives a back end as the gateway does, from code that is not async."""

    site: Site
    run: Callable
    backend: Backend
    name: str = field(default_factory=lambda: f"test-{random_name(8)}")
    token: str = field(default_factory=secrets.token_hex)

    def ensure(self):
        self.run(self.backend.ensure(self.name, self.site.spec, self.token))

    def observe(self):
        return self.run(self.backend.observe(self.name, self.site.spec, self.token))

    def until(self, check, what):
        deadline = time.monotonic() + PATIENCE
        while not (result := check()):
            assert time.monotonic() < deadline, f"gave up waiting for {what}: {self.observe()}"
            self.run(asyncio.sleep(0.2))
        return result

    @contextmanager
    def ray(self, endpoint=None):
        client = RayClient(endpoint or self.observe().endpoint)
        try:
            yield client
        finally:
            self.run(client.close())

    def session(self, endpoint=None):
        with self.ray(endpoint) as ray:
            try:
                return self.run(ray.session())
            except RayUnreachable:
                return None

    def start(self):
        def answers():
            seen = self.observe()
            assert seen.phase not in (Phase.ABSENT, Phase.FAILED), seen
            assert seen.phase is Phase.UP or seen.reason
            return seen.phase is Phase.UP and self.session(seen.endpoint)

        self.ensure()
        self.until(answers, "Ray to answer")

    def delete(self):
        self.until(lambda: self.run(self.backend.delete(self.name, self.site.spec)), "the cluster to go")

    @contextmanager
    def after_restart(self):
        other = replace(self, backend=self.site.connect())
        try:
            yield other
        finally:
            self.run(other.backend.close())


@contextmanager
def planned(site):
    """A cluster that is not started yet, and is removed afterwards."""
    with asyncio.Runner() as runner:
        cluster = Cluster(site, runner.run, site.connect())
        try:
            yield cluster
        finally:
            cluster.delete()
            runner.run(cluster.backend.close())


class Contract:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(site):
        with planned(site) as cluster:
            cluster.start()
            yield cluster

    def test_a_cluster_that_was_never_made_is_absent_and_deleted_already(self, site):
        with planned(site) as cluster:
            assert cluster.observe().phase is (Phase.ABSENT if cluster.backend.owns_clusters else Phase.UP)
            assert cluster.name not in cluster.run(cluster.backend.names())
            assert cluster.run(cluster.backend.delete(cluster.name, cluster.site.spec))

    def test_its_endpoint_takes_a_package_runs_a_job_and_gives_the_log(self, cluster):
        package = io.BytesIO()
        with zipfile.ZipFile(package, "w") as archive:
            archive.writestr("greeting", "hello from the package\n")

        async def content():
            yield package.getvalue()

        async def accepted(ray):
            try:
                await ray.ensure_package("code.zip", len(package.getvalue()), content)
                await ray.submit({"submission_id": "one", "entrypoint": "cat greeting", "runtime_env": runtime_env})
            except RayUnreachable:
                return False
            return True

        async def log(ray, node):
            return await ray.log_file(node, "job-driver-one.log")

        runtime_env = {"working_dir": "gcs://code.zip", "env_vars": cluster.observe().job_env}
        with cluster.ray() as ray:
            cluster.until(lambda: cluster.run(accepted(ray)), "Ray to accept the job")
            cluster.until(lambda: cluster.run(ray.job("one")).ended, "the job to end")
            job = cluster.run(ray.job("one"))
            assert job.status == "SUCCEEDED", job
            assert b"hello from the package" in cluster.run(log(ray, job.node))

    def test_ray_refuses_a_caller_without_the_token(self, cluster):
        with cluster.ray(replace(cluster.observe().endpoint, headers={})) as ray:
            assert cluster.run(ray.http.request("GET", "/api/jobs/")).status == 401

    def test_a_restarted_gateway_finds_the_same_cluster_and_starts_no_other(self, cluster):
        with cluster.after_restart() as again:
            assert (cluster.name in again.run(again.backend.names())) == again.backend.owns_clusters
            again.ensure()
            assert again.observe().phase is Phase.UP
            assert again.observe().nodes == cluster.observe().nodes
            assert again.session() == cluster.session() is not None

    def test_delete_ends_the_cluster_only_if_it_is_ours(self, cluster):
        """The last, as it takes the cluster that the others share."""
        endpoint = cluster.observe().endpoint
        with cluster.after_restart() as again:
            again.delete()
            assert again.run(again.backend.delete(again.name, again.site.spec))
            assert cluster.name not in again.run(again.backend.names())
            if again.backend.owns_clusters:
                assert again.observe().phase is Phase.ABSENT
                assert not again.session(endpoint)
            else:
                assert again.session(endpoint)
