"""Every test here runs twice: against stock Ray, and against a gateway in front of the same cluster."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from ray.job_submission import JobSubmissionClient

from raygate.domain.names import random_name
from tests.support.gateway import BIN, clean_environment
from tests.support.waiting import PATIENCE, until


class Target:
    def __init__(self, url, token, home, gateway=None):
        self.url, self.token, self.gateway = url, token, gateway
        self.client = self.client_of(token)
        self.http = httpx2.Client(
            base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=PATIENCE, trust_env=False
        )
        self._environment = clean_environment(RAY_AUTH_TOKEN=token, HOME=str(home))

    def client_of(self, token):
        return JobSubmissionClient(self.url, headers={"Authorization": f"Bearer {token}"})

    def expects(self, *, ray, raygate):
        """Only for a test that is marked as a difference."""
        return raygate if self.gateway else ray

    def cli(self, command, *arguments):
        words = [BIN / "ray", "job", command, "--address", self.url, *arguments]
        return subprocess.run(words, env=self._environment, capture_output=True, text=True, timeout=2 * PATIENCE)

    def submit(self, entrypoint, **options):
        return self.client.submit_job(entrypoint=entrypoint, **options)

    def post(self, **body):
        """A submit that the client's own checks have not seen."""
        return self.http.post("/api/jobs/", json={"entrypoint": "true"} | body)

    def ended(self, job_id):
        until(lambda: self.client.get_job_status(job_id).is_terminal(), lambda: self.client.get_job_info(job_id))
        return self.client.get_job_info(job_id)

    def prints(self, job_id, line):
        until(lambda: line in self.client.get_job_logs(job_id).splitlines(), f"the line {line}")

    @staticmethod
    def new_id():
        return f"compat-{random_name(8)}"


@pytest.fixture(scope="module", params=["ray", "raygate"])
def target(request, ray_head, start_for_module, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    if request.param == "ray":
        target = Target(ray_head.url, ray_head.token, home)
    else:
        gateway = start_for_module({"backends": {"ray": ray_head.backend()}})
        target = Target(gateway.url, gateway.token_for("member"), home, gateway)
    with target.http:
        yield target


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads
