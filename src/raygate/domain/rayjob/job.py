"""Converts a RayJob's own fields, and its choice of cluster."""

from collections.abc import Iterable
from typing import Any

from raygate.domain.errors import Invalid
from raygate.domain.rayjob.advice import IGNORED
from raygate.domain.rayjob.beside import Beside
from raygate.domain.rayjob.fields import Fields, UnusedFields, without_empty
from raygate.domain.rayjob.pods import PodReader
from raygate.domain.rayjob.submitter import submitted_by
from raygate.domain.yaml_files import load_mapping


def convert(
    manifest: dict[str, Any], source: str, others: Iterable[dict[str, Any]] = ()
) -> tuple[dict[str, Any], list[str]]:
    """Convert a RayJob manifest to a job's spec, not yet validated, and remarks on the fields that were ignored.

    Raise Invalid, listing every refused field. `source` names the file in messages, and `others` are the file's other
    objects, among which ConfigMaps are looked up.
    """
    unused = UnusedFields(source)
    root = Fields(manifest, "", unused)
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
    spec |= submitted_by(fields)
    if spec["timeout"]:
        unused.ignored["it limits the time spent running; --start-timeout limits the start"] = [
            "the cluster's start in spec.activeDeadlineSeconds"
        ]
    if fields.flag("suspend") and not spec["queue"]:  # With a queue it only means "wait for Kueue".
        fields.refuse("suspend", "a job starts as soon as its queue admits it; remove it")
    beside = Beside(others, unused)
    _add_cluster(fields, spec, beside)
    beside.close()
    for key in labels.rest:
        labels.ignore(key, IGNORED["labels"])
    for key in identity.rest:
        identity.ignore(key, IGNORED.get(key, IGNORED["metadata"]))
    fields.close()
    root.close()
    if unused.refused:
        lines = (f"\n  {', '.join(places)}: {why}" for why, places in unused.refused.items())
        raise Invalid(f"{source} has fields that Raygate cannot honour; remove or correct them:{''.join(lines)}")
    return without_empty(**spec), [f"ignoring {', '.join(places)}: {why}" for why, places in unused.ignored.items()]


def _add_cluster(fields: Fields, spec: dict[str, Any], beside: Beside) -> None:
    """Add the RayJob's cluster to `spec`: an existing one by name, or its nodes, image, variables and secrets."""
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
    pods = PodReader(beside)
    autoscaling = bool(cluster.flag("enableInTreeAutoscaling"))
    head = pods.node(cluster.child("headGroupSpec"))
    workers = [_worker_group(group, pods, autoscaling) for group in cluster.children("workerGroupSpecs")]
    spec["cluster"] = {"head": head, "workers": workers, "autoscaling": autoscaling}
    spec["cluster"] |= without_empty(pod=pods.additions())
    spec["secrets"] = list(pods.variables.of_kind("secret")) or None
    spec["image"] = pods.image
    if env := pods.variables.of_kind("value"):
        given = Fields(spec["runtime_env"].get("env_vars"), "spec.runtimeEnvYAML.env_vars", fields.unused).rest
        spec["runtime_env"]["env_vars"] = env | given
        fields.unused.ignored["it is set for the job on every node, and not for Ray's own processes"] = [
            "the scope of the containers' env"
        ]
    cluster.close()


def _worker_group(group: Fields, pods: PodReader, autoscaling: bool) -> dict[str, Any]:
    """Convert an entry of workerGroupSpecs to a worker group of a job's spec."""
    replicas, fewest, most = group.count("replicas") or 0, group.count("minReplicas") or 0, group.count("maxReplicas")
    if autoscaling and most is None:
        group.refuse("maxReplicas", "give it, since quota is charged for the cluster at its largest")
    replicas = max(fewest, replicas if most is None else min(replicas, most))  # KubeRay clamps it too.
    hosts = group.count("numOfHosts") or 1
    counts = {"replicas": replicas} | ({"min_replicas": fewest, "max_replicas": most or 0} if autoscaling else {})
    nodes = {key: count * hosts for key, count in counts.items()} | ({"hosts": hosts} if hosts > 1 else {})
    return without_empty(name=group.text("groupName").lower(), **nodes) | pods.node(group)
