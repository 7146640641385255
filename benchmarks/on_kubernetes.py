"""From a submit until its command runs on Kubernetes, beside a plain KubeRay RayJob.

tests/system/kubernetes/rig/run .venv/bin/python -m benchmarks.on_kubernetes
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import click

from benchmarks import report
from benchmarks.figures import Figure
from tests.support.gateway import log_of
from tests.support.waiting import until
from tests.system.kubernetes.kube import HEAD, RAY_IMAGE, create, items, kubectl, unique
from tests.system.kubernetes.prepared import configuration, prepared

# The rig's pods have this machine's clock, so neither side's way of reporting a start is part of the figure.
_COMMAND = "python -c 'import time; print(2 * chr(64), time.time())'"
_ENV = [
    {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"},
    {"name": "RAY_USAGE_STATS_REPORT_URL", "value": "http://127.0.0.1:9/"},
    {"name": "RAY_AUTH_MODE", "value": "disabled"},  # Otherwise this Ray works only with a token.
]
_PATIENCE = 180
_POLL = 1.0


def _began_at(log):
    return float(log.split("@@")[1].split()[0])


def _through_raygate(client):
    submitted = time.time()
    job = client.submit(_COMMAND)
    info = job.wait(_PATIENCE)
    assert info.state == "succeeded", info.reason
    return _began_at(log_of(job)) - submitted


def _as_ray_job(namespace, **where):
    """In KubeRay's default mode, in which a Kubernetes Job submits the command and prints its log."""
    name, submitted = unique("job"), time.time()
    spec = {"entrypoint": _COMMAND} | where
    submitter = {"name": "submitter", "image": RAY_IMAGE, "env": _ENV}
    spec["submitterPodTemplate"] = {"spec": {"restartPolicy": "Never", "containers": [submitter]}}
    create("ray.io/v1", "RayJob", name, namespace, spec=spec)

    def has_ended():
        time.sleep(_POLL)
        [status] = [job.get("status", {}) for job in items("rayjobs", namespace) if job["metadata"]["name"] == name]
        assert status.get("jobDeploymentStatus") not in ("Failed", "ValidationFailed"), status
        return status.get("jobDeploymentStatus") == "Complete" and status

    status = until(has_ended, f"RayJob {name} to end", _PATIENCE)
    return _began_at(kubectl("logs", "-n", namespace, f"job/{name}")) - submitted, status["rayClusterName"]


def _plain_cluster():
    ray = {"name": "ray", "image": RAY_IMAGE, "env": _ENV}
    ray["resources"] = {"requests": HEAD, "limits": {"memory": HEAD["memory"]}}
    pod = {"terminationGracePeriodSeconds": 1, "containers": [ray]}
    return {"headGroupSpec": {"rayStartParams": {"num-cpus": "1"}, "template": {"spec": pod}}}


def _round(client, namespace, plain):
    """Raygate's cold and warm times, and a RayJob's. One cluster exists at a time."""
    ours = _through_raygate(client), _through_raygate(client)
    client.delete_cluster(client.clusters()[0].name)
    until(lambda: not client.clusters() and not items("pods", namespace), "Raygate's cluster to go", _PATIENCE)
    cold, cluster = _as_ray_job(plain, rayClusterSpec=_plain_cluster())
    warm, _ = _as_ray_job(plain, clusterSelector={"ray.io/cluster": cluster})
    kubectl("delete", "rayjobs", "--all", "-n", plain, "--cascade=foreground")
    until(lambda: not items("pods", plain), "the RayJob's cluster to go", _PATIENCE)
    return *ours, cold, warm


@click.command(help=__doc__)
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(1))
@click.option("--write", is_flag=True, help="Put the figures in docs/performance.md.")
def main(rounds, write):
    conditions, name, plain = report.conditions(), unique("bench"), unique("plain")
    kubectl("create", "namespace", plain)
    try:
        with tempfile.TemporaryDirectory() as folder, prepared(Path(folder), configuration(name)) as gateway:
            client = gateway.start().client()
            times = [_round(client, name, plain) for _ in range(rounds)]
    finally:
        kubectl("delete", "namespace", plain)
    cold, warm, plain_cold, plain_warm = map(median, zip(*times, strict=True))
    figures = [
        Figure("Submit to running, on a new cluster", cold, "s", plain_cold, "a RayJob"),
        Figure("Submit to running, on a warm cluster", warm, "s", plain_warm, "a RayJob"),
    ]
    click.echo(table := f"{conditions}\n\n{report.table(figures)}")
    if write:
        report.publish_part(report.PAGE, "kubernetes", table)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.on_kubernetes")
