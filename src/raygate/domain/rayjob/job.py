"""Converts a RayJob's own fields, and its choice of cluster."""

from typing import Any

from raygate.domain.errors import Invalid
from raygate.domain.rayjob.advice import IGNORED
from raygate.domain.rayjob.fields import Fields, Findings, without_empty
from raygate.domain.rayjob.pods import PodReader
from raygate.domain.yaml_files import load_mapping


def convert(manifest: dict[str, Any], source: str) -> tuple[dict[str, Any], list[str]]:
    """Return the job's spec, not yet validated, and a remark for each group of ignored fields.

    Raises Invalid, listing every refused field. `source` names the file in messages.
    """
    findings = Findings(source)
    root = Fields(manifest, "", findings)
    if not root.text("apiVersion").startswith("ray.io/"):
        raise Invalid(f"{source}: a RayJob's apiVersion is ray.io/v1")
    root.take("kind"), root.take("status")
    identity, fields = root.child("metadata"), root.child("spec")
    name, labels = identity.text("name") or identity.text("generateName"), identity.child("labels")
    spec = {
        "queue": labels.text("kueue.x-k8s.io/queue-name"),
        "priority": labels.text("kueue.x-k8s.io/priority-class"),
        "command": fields.text("entrypoint"),
        "id": fields.text("jobId"),
        "metadata": ({"job_name": name} if name else {}) | fields.child("metadata").rest,
        "runtime_env": load_mapping(fields.text("runtimeEnvYAML"), f"{source}: spec.runtimeEnvYAML"),
        "retries": fields.take("backoffLimit"),
        "timeout": fields.take("activeDeadlineSeconds"),
        "start_timeout": fields.take("preRunningDeadlineSeconds"),
        "driver": without_empty(
            cpus=fields.take("entrypointNumCpus"),
            gpus=fields.take("entrypointNumGpus"),
            resources=fields.json_object("entrypointResources"),
        ),
    }
    if spec["timeout"]:
        findings.ignored["it limits the time spent running; --start-timeout limits the start"] = [
            "the cluster's start in spec.activeDeadlineSeconds"
        ]
    if fields.take("suspend") and not spec["queue"]:  # With a queue it only means "wait for Kueue".
        fields.refuse("suspend", "a job starts as soon as its queue admits it")
    _add_cluster(fields, spec)
    for key in labels.rest:
        labels.ignore(key, IGNORED["labels"])
    for key in identity.rest:
        identity.ignore(key, IGNORED.get(key, IGNORED["metadata"]))
    fields.close()
    root.close()
    if findings.refused:
        lines = (f"\n  {', '.join(places)}: {why}" for why, places in findings.refused.items())
        raise Invalid(f"{source} has fields that Raygate cannot honour; remove or correct them:{''.join(lines)}")
    return without_empty(**spec), [f"ignoring {', '.join(places)}: {why}" for why, places in findings.ignored.items()]


def _add_cluster(fields: Fields, spec: dict[str, Any]) -> None:
    selector, cluster = fields.child("clusterSelector"), fields.child("rayClusterSpec")
    name = selector.text("ray.io/cluster")
    selector.close()
    if name:
        spec["cluster"] = {"name": name}
        if cluster.rest:
            fields.ignore("rayClusterSpec", "clusterSelector names an existing cluster")
        return
    if not cluster.rest:
        return
    pods = PodReader()
    autoscaling = cluster.take("enableInTreeAutoscaling", False)
    head = pods.node(cluster.child("headGroupSpec"))
    workers = [_worker_group(group, pods, autoscaling) for group in cluster.children("workerGroupSpecs")]
    spec["cluster"] = {"head": head, "workers": workers, "autoscaling": autoscaling}
    spec["image"] = pods.image
    if pods.env:
        given = Fields(spec["runtime_env"].get("env_vars"), "spec.runtimeEnvYAML.env_vars", fields.findings).rest
        spec["runtime_env"]["env_vars"] = pods.env | given
        fields.findings.ignored["it is set for the job on every node, and not for Ray's own processes"] = [
            "the scope of the containers' env"
        ]
    cluster.close()


def _worker_group(group: Fields, pods: PodReader, autoscaling: bool) -> dict[str, Any]:
    replicas, fewest, most = group.count("replicas") or 0, group.count("minReplicas") or 0, group.count("maxReplicas")
    if autoscaling and most is None:
        group.refuse("maxReplicas", "it is missing, and quota is charged for the cluster at its largest")
    if group.count("numOfHosts") not in (None, 1):
        group.refuse("numOfHosts", "a replica is one pod")
    replicas = max(fewest, replicas if most is None else min(replicas, most))  # KubeRay clamps it too.
    limits = {"min_replicas": fewest, "max_replicas": most} if autoscaling else {}
    return without_empty(name=group.text("groupName").lower(), replicas=replicas, **limits) | pods.node(group)
