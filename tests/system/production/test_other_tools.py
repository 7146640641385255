"""The recipes of docs/other-tools.md, as written but for the address, the token and the folder, on real Ray."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.gateway import log_of, reaches
from tests.support.other_tools import confined, installed, started
from tests.support.waiting import PATIENCE, until
from tests.support.watching import outlast

ROOT = Path(__file__).parents[3]
SUCCEEDS = "print('trained', 6 * 7)"
FAILS = "print('diverged', 6 * 7); raise SystemExit(3)"
GOES_ON = "import time; time.sleep(600)"

GO_MAIN = """package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"time"

	rayv1 "github.com/ray-project/kuberay/ray-operator/apis/ray/v1"
	"github.com/ray-project/kuberay/ray-operator/controllers/ray/utils/dashboardclient"
	utiltypes "github.com/ray-project/kuberay/ray-operator/controllers/ray/utils/types"
)

func main() {
	ctx, _ := signal.NotifyContext(context.Background(), os.Interrupt)
	job, err := run(ctx, os.Args[1])
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	fmt.Println(job.JobStatus, job.Message)
}
"""
# The operator's own way, for a task that is killed before it has handed the wait to its trigger.
AIRFLOW_ON_KILL = """
from ray_provider.operators import SubmitRayJob

task = SubmitRayJob(task_id="t", conn_id="raygate", entrypoint="sleep 600", runtime_env={}, wait_for_completion=False)
task.execute({})
task.on_kill()
"""
REPORTS = """
from dagster_pipes import open_dagster_pipes

with open_dagster_pipes() as pipes:
    pipes.log.info(f"epoch {6 * 7}")
    pipes.report_asset_materialization({"loss": 0.125, "notes": "long " * 100_000})
"""
DAGSTER_READS = """
import dagster as dg

event = dg.DagsterInstance.get().get_latest_materialization_event(dg.AssetKey("model"))
metadata = event.asset_materialization.metadata
print(metadata["loss"].value, len(metadata["notes"].value), metadata["Ray Job ID"].value)
"""


class Reader:
    """Someone who follows a section of the page, in a folder of their own."""

    def __init__(self, gateway, folder, environment):
        self.gateway, self.folder, self.environment = gateway, folder, environment
        self.code = folder / "training"
        self.code.mkdir()
        self.token = environment["RAYGATE_TOKEN"] = gateway.token_for("ada")
        self._operator = gateway.client()

    def recipe(self, section, language):
        text = (ROOT / "docs/other-tools.md").read_text().split(f"\n## {section}\n")[1]
        block = re.search(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]
        block = block.replace("https://raygate.example.com", self.gateway.url).replace("/opt/training", str(self.code))
        return block.replace("Bearer TOKEN", f"Bearer {self.token}")

    def save(self, name, text):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    @property
    def said(self):
        return (self.folder / "output").read_text()

    def start(self, command):
        return started(command, self.folder / "output", cwd=self.code, env=self.environment)

    def run(self, command):
        with self.start(command) as process:
            return process.wait(PATIENCE)

    @contextlib.contextmanager
    def submitting(self, command, script):
        """The tool's process, and the job that it submits, as the operator sees it."""
        (self.code / "train.py").write_text(script)
        earlier = {info.id for info in self._operator.jobs()}

        def new_ids():
            gone = process.poll() is not None
            found = {info.id for info in self._operator.jobs(user="ada")} - earlier
            assert found or not gone, "it ended without a job"
            return found

        with self.start(command) as process:
            [job_id] = until(new_ids)
            yield process, self._operator.job(job_id)

    def finish(self, command, script):
        """The tool's exit code, and its job as it ended."""
        with self.submitting(command, script) as (process, job):
            return process.wait(PATIENCE), job.info()

    def cancel(self, command, number):
        """The same, after a signal to the tool while its job runs."""
        with self.submitting(command, GOES_ON) as (process, job):
            reaches(job, "running")
            process.send_signal(number)
            return process.wait(PATIENCE), job.wait(PATIENCE)


@pytest.fixture
def reader(gateway, tmp_path):
    with confined(tmp_path) as environment:
        yield Reader(gateway, tmp_path, environment)


def test_ci(reader):
    workflow = yaml.safe_load(reader.recipe("CI", "yaml"))["jobs"]["train"]
    reader.environment |= workflow["env"] | {"RAYGATE_TOKEN": reader.token}
    step = ["bash", "-e", reader.save("step.sh", workflow["steps"][-1]["run"])]

    assert reader.finish(step, SUCCEEDS)[0] == 0 and "trained 42\n" in reader.said
    code, job = reader.finish(step, FAILS)
    assert (code, job.attempts) == (3, 1) and "diverged 42\n" in reader.said
    code, job = reader.cancel(step, signal.SIGINT)
    assert (code, job.state, job.reason) == (130, "stopped", "stopped by ada")


@pytest.fixture
def run_dag(reader):
    """The command that runs the recipe's DAG once, with its trigger."""
    airflow = installed("airflow") / "airflow"
    reader.environment["AIRFLOW_CONN_RAYGATE"] = reader.recipe("Airflow", "json")
    reader.save("dags/training.py", reader.recipe("Airflow", "python"))
    assert reader.run([airflow, "db", "migrate"]) == 0
    return [airflow, "dags", "test", "training"]


@pytest.mark.slowest
def test_airflow_follows_a_job_to_its_end(reader, run_dag):
    code, job = reader.finish(run_dag, SUCCEEDS)
    assert (code, job.state, job.spec["stop_if_unwatched"]) == (0, "succeeded", 300) and "trained 42" in reader.said
    code, job = reader.finish(run_dag, FAILS)
    assert (code, job.exit_code) == (1, 3) and "diverged 42" in reader.said
    assert f"Job {job.id} completed with status FAILED" in reader.said


@pytest.mark.slowest
def test_airflow_leaves_no_job_behind_when_its_task_is_killed(reader, run_dag):
    reader.environment["AIRFLOW_CONN_RAYGATE"] = reader.recipe("Airflow", "json").replace('"5m"', '"15s"')
    with reader.submitting(run_dag, GOES_ON) as (_, job):
        outlast(reader.gateway, "15s")
        assert job.info().state == "running"
    assert job.wait(PATIENCE).reason.startswith("its client has gone")
    code, job = reader.finish([installed("airflow") / "python", "-c", AIRFLOW_ON_KILL], "")
    assert code == 1 and "non-terminal state" in reader.said
    assert reader.gateway.client().job(job.id).wait(PATIENCE).reason.startswith("its client has gone")


@pytest.mark.slowest
def test_dagster(reader):
    programs = installed("dagster")
    [package] = programs.parent.glob("lib/*/site-packages/dagster_pipes")
    shutil.copytree(package, reader.code / package.name)  # In place of an install, which would need an index.
    definitions = reader.save("definitions.py", reader.recipe("Dagster", "python"))
    materialize = [programs / "dagster", "asset", "materialize", "--select", "model", "-f", definitions]

    code, job = reader.finish(materialize, REPORTS)
    assert (code, job.state) == (0, "succeeded") and "epoch 42" in reader.said
    assert reader.run([programs / "python", "-c", DAGSTER_READS]) == 0
    assert reader.said.endswith(f"0.125 500000 {job.id}\n")
    code, job = reader.finish(materialize, FAILS)
    assert (code, job.exit_code) == (1, 3) and re.search(r"failed with status FAILED.*diverged 42", reader.said, re.S)
    code, job = reader.cancel(materialize, signal.SIGINT)
    assert (code, job.state, job.reason) == (1, "stopped", "stopped by ada")


@pytest.mark.slowest
def test_codeflare(reader):
    script = [installed("codeflare") / "python", reader.save("submit.py", reader.recipe("CodeFlare", "python"))]

    assert reader.finish(script, SUCCEEDS)[0] == 0 and "SUCCEEDED trained 42\n" in reader.said
    code, job = reader.finish(script, FAILS)
    assert (code, job.exit_code) == (1, 3) and "FAILED diverged 42\n" in reader.said
    code, job = reader.cancel(script, signal.SIGINT)
    assert code != 0 and "KeyboardInterrupt" in reader.said
    assert (job.state, job.reason) == ("stopped", "stopped by ada")


@pytest.mark.slowest
def test_kuberays_go_client(reader):
    source = reader.save("go/main.go", GO_MAIN + reader.recipe("KubeRay's Go client", "go"))
    # The Kubernetes rig's module pins this KubeRay. With the rig's flags, the two share Go's build cache.
    flags = ["-trimpath", "-buildvcs=false", "-gcflags=all=-N -l -dwarf=false", "-o", source.with_suffix("")]
    module = ROOT / "tests/system/kubernetes/rig/go"
    subprocess.run(["go", "-C", module, "build", *flags, source], env=os.environ | {"CGO_ENABLED": "0"}, check=True)
    program = [source.with_suffix(""), f"python {reader.code}/train.py"]

    code, job = reader.finish(program, SUCCEEDS)
    assert (code, log_of(reader.gateway.client().job(job.id))) == (0, "trained 42\n") and "SUCCEEDED" in reader.said
    assert reader.finish(program, FAILS)[1].exit_code == 3 and re.match(r"FAILED .*\ndiverged 42", reader.said)
    code, job = reader.cancel(program, signal.SIGINT)
    assert (code, reader.said, job.reason) == (1, "context canceled\n", "stopped by ada")
