"""Choosing a cluster's queue in Kueue, and reading its admission from its Workload."""

import re
import time
from dataclasses import dataclass

from raygate.backends.base import ClusterStatus, Phase
from raygate.backends.kubernetes.api import Api
from raygate.backends.kubernetes.objects import Object, ResourceType, condition
from raygate.domain.capacity.clusters import ClusterSpec
from raygate.domain.errors import Unavailable
from raygate.domain.states import Cause

GROUP = "kueue.x-k8s.io"
QUEUE_LABEL = f"{GROUP}/queue-name"
PRIORITY_LABEL = f"{GROUP}/priority-class"
OWNER_LABEL = f"{GROUP}/job-uid"
DEFAULT_QUEUE_ANNOTATION = f"{GROUP}/default-queue"
ELASTIC_ANNOTATION = f"{GROUP}/elastic-job"
FLAVOR_LABEL = "raygate/flavor"
HEADS_TAINT = "raygate/heads"
VERSIONS = ("v1beta2", "v1beta1")

_DISCOVER_EVERY = 60
# Kueue lists why each flavor is no good, and the taints that keep a cluster to its own are no news.
_OTHER_FLAVOR = rf"untolerated taint \{{(?:{FLAVOR_LABEL}|{HEADS_TAINT}) [^}}]*\}} in flavor [\w.-]+"
# Only the first three cost the job nothing: its next cluster waits in Kueue until there is room or the queue opens.
# After any other reason, such as PodsReadyTimeout, the same would happen again, so the cluster has simply failed.
_EVICTIONS = {
    "Preempted": Cause.PREEMPTED,
    "ClusterQueueStopped": Cause.PREEMPTED,
    "LocalQueueStopped": Cause.PREEMPTED,
    "Deactivated": Cause.STOPPED,  # By a person. When Kueue does it, the reason goes on with DueTo.
    "DeactivatedDueToMaximumExecutionTimeExceeded": Cause.TIMEOUT,
}


@dataclass(frozen=True)
class Kueue:
    version: str

    def kind(self, name: str) -> ResourceType:
        plural = name.lower() + ("es" if name.endswith("s") else "s")
        return ResourceType(f"{GROUP}/{self.version}", name, plural, namespaced=name in ("LocalQueue", "Workload"))


class Discovery:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._found: Kueue | None = None
        self._good_until = 0.0

    async def kueue(self) -> Kueue | None:
        """The newest version of its API that both sides know, or None if it is not installed."""
        if not self._found or time.monotonic() >= self._good_until:
            group = await self._api.read(f"/apis/{GROUP}") or {}
            served = {entry["version"] for entry in group.get("versions", ())}
            self._found = next((Kueue(version) for version in VERSIONS if version in served), None)
            self._good_until = time.monotonic() + _DISCOVER_EVERY
        return self._found


async def queue_labels(api: Api, kueue: Kueue, spec: ClusterSpec) -> dict[str, str]:
    """The labels that put a cluster in a queue. They name only what exists, or Kueue would wait for ever."""
    queue = choose_queue(await api.items(kueue.kind("LocalQueue"), spec.namespace), spec)
    if not queue:
        return {}
    if spec.priority_class and await api.get(kueue.kind("WorkloadPriorityClass"), None, spec.priority_class):
        return {QUEUE_LABEL: queue, PRIORITY_LABEL: spec.priority_class}
    return {QUEUE_LABEL: queue}


def choose_queue(local_queues: list[Object], spec: ClusterSpec) -> str | None:
    """The job's queue, or the default by Kueue's convention, or by CodeFlare's. None if the namespace has no queues."""
    annotations = {q["metadata"]["name"]: q["metadata"].get("annotations") or {} for q in local_queues}
    marked = [name for name, notes in annotations.items() if notes.get(DEFAULT_QUEUE_ANNOTATION, "").lower() == "true"]
    chosen = next((name for name in (spec.queue, "default", *marked) if name in annotations), None)
    if annotations and not chosen:
        raise Unavailable(
            f"the namespace {spec.namespace} has no LocalQueue named {spec.queue} and no default one "
            f"(it has {', '.join(annotations)}); `raygate kube setup` makes it"
        )
    return chosen


def admission(workloads: list[Object], queue: str, *, has_run: bool) -> ClusterStatus | None:
    """A QUEUED or FAILED observation if Kueue holds back or has evicted the cluster, and otherwise None."""
    current = [workload for workload in workloads if not condition(workload, "Finished", "True")]
    for workload in current:
        if eviction := _eviction(workload, has_run=has_run):
            return eviction
    if not current or any(condition(workload, "Admitted", "True") for workload in current):
        return None
    refusal = condition(current[0], "QuotaReserved", "False")
    words = refusal["message"] if refusal else "; ".join(_pending_checks(current[0]))
    words = re.sub(f", {_OTHER_FLAVOR}|{_OTHER_FLAVOR}, ", "", words)
    wants_room = "insufficient unused quota" in words
    if not wants_room and ("maximum capacity" in words or "unavailable in ClusterQueue" in words):
        return ClusterStatus(phase=Phase.FAILED, reason=f"Kueue's queue {queue} can never admit the cluster: {words}")
    reason = f"waiting in Kueue's queue {queue}" + (f": {words}" if words else "")
    return ClusterStatus(phase=Phase.QUEUED, reason=reason, wants_room=wants_room)


def _eviction(workload: Object, *, has_run: bool) -> ClusterStatus | None:
    # Once admitted again it is False, but the Ray that our jobs ran on is gone all the same.
    if not (evicted := condition(workload, "Evicted")):
        return None
    is_current = evicted["status"] == "True"
    counted = workload["status"].get("schedulingStats", {}).get("evictions", ())
    reasons = [evicted["reason"]] if is_current else [_counted_reason(entry) for entry in counted] or ["Preempted"]
    # A check that asks for another try, such as one for new nodes, does so before there are pods. Kueue bounds those.
    reasons = [reason for reason in reasons if reason != "AdmissionCheck" or (has_run and is_current)]
    if not reasons and workload.get("spec", {}).get("active", True):
        return None
    words = f"Kueue evicted the cluster: {evicted['message']}"
    return ClusterStatus(phase=Phase.FAILED, reason=words, cause=_EVICTIONS.get(reasons[-1]) if reasons else None)


def _counted_reason(entry: Object) -> str:
    """The reason as the Evicted condition had it: there, Kueue joins a deactivation and its cause."""
    reason, cause = str(entry["reason"]), entry.get("underlyingCause")
    return f"{reason}DueTo{cause}" if reason == "Deactivated" and cause else reason


def _pending_checks(workload: Object) -> list[str]:
    checks = workload.get("status", {}).get("admissionChecks") or ()
    return [
        f"{check['name']}: {check.get('message') or check['state']}" for check in checks if check["state"] != "Ready"
    ]
