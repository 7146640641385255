"""States that a one-node cluster without a registry cannot be brought into. tests/kubernetes has the others."""

import pytest

from raygate.backends.base import Phase
from raygate.backends.kuberay.diagnosis import Facts, diagnose
from raygate.domain.states import Cause

BEFORE, PROVISIONED, AFTER = (f"2026-01-01T00:0{minute}:00Z" for minute in range(3))
OOM = {"terminated": {"reason": "OOMKilled", "exitCode": 137, "finishedAt": AFTER}}


def cluster(*, up):
    conditions = [{"type": "RayClusterProvisioned", "status": str(up), "lastTransitionTime": PROVISIONED}]
    return {"metadata": {"uid": "cluster"}, "spec": {}, "status": {"conditions": conditions}}


def pod(role="head", created=BEFORE, conditions=(), **container):
    return {
        "metadata": {"name": role, "uid": role, "creationTimestamp": created, "labels": {"ray.io/node-type": role}},
        "spec": {"containers": [{"name": "ray", "resources": {"limits": {"memory": "2Gi"}}}]},
        "status": {"conditions": conditions, "containerStatuses": [{"name": "ray", **container}]},
    }


def test_a_slow_pull_is_named():
    pulling = {"metadata": {"name": "e"}, "lastTimestamp": AFTER, "type": "Normal", "reason": "Pulling"}
    head = pod(state={"waiting": {"reason": "ContainerCreating"}})
    events = {"head": [pulling | {"message": 'Pulling image "ray"'}]}
    seen = diagnose(Facts(cluster=cluster(up=False), pods=[head], events=events))
    assert (seen.phase, seen.reason) == (Phase.STARTING, 'pod head: Pulling image "ray"')


@pytest.mark.parametrize(
    ("message", "phase"),
    [("failed to resolve reference: ray:0: not found", Phase.FAILED), ("i/o timeout", Phase.STARTING)],
)
def test_only_a_pull_that_cannot_succeed_fails_the_cluster(message, phase):
    head = pod(state={"waiting": {"reason": "ErrImagePull", "message": message}})
    seen = diagnose(Facts(cluster=cluster(up=False), pods=[head]))
    assert seen.phase is phase
    assert message in seen.reason


@pytest.mark.parametrize(
    "pods",
    [
        {"pods": [pod(state=OOM)]},
        {"pods": [pod(state={"running": {}}, lastState=OOM)]},
        {"pods": [pod(created=AFTER)], "departed": [pod(state=OOM)]},
    ],
)
def test_a_head_that_ran_out_of_memory_is_named_even_once_it_is_restarted_or_replaced(pods):
    seen = diagnose(Facts(cluster=cluster(up=True), **pods))
    assert (seen.phase, seen.cause) == (Phase.FAILED, Cause.OUT_OF_MEMORY)
    assert "OOMKilled at its limit of 2Gi" in seen.reason


def test_a_worker_that_ran_out_of_memory_is_named_and_the_cluster_goes_on():
    seen = diagnose(Facts(cluster=cluster(up=True), pods=[pod(), pod("worker", lastState=OOM)]))
    assert seen.phase is Phase.UP
    assert "pod worker was OOMKilled" in seen.reason


def test_the_end_of_a_dead_containers_output_is_quoted_as_plain_text():
    output = "noise " * 1000 + "\n  start()\n  ^^^^^^^\n\x1b[31mGCS is down\x1b[39m\n"
    head = pod(state={"terminated": {"exitCode": 1, "finishedAt": AFTER, "message": output}})
    reason = diagnose(Facts(cluster=cluster(up=True), pods=[head])).reason
    assert reason.startswith("container ray of pod head exited with 1: ... noise noise")
    assert reason.endswith("noise start() GCS is down")
    assert len(reason) < 600


def test_a_restart_from_before_the_cluster_was_ready_is_no_loss():
    head = pod(state={"running": {}}, lastState={"terminated": {"exitCode": 1, "finishedAt": BEFORE}})
    assert diagnose(Facts(cluster=cluster(up=True), pods=[head])).phase is Phase.UP


def test_a_head_that_was_replaced_unseen_is_a_loss():
    assert diagnose(Facts(cluster=cluster(up=True), pods=[pod(created=AFTER)])).phase is Phase.FAILED


@pytest.mark.parametrize(("why", "cause"), [("PreemptionByScheduler", Cause.PREEMPTED), ("TerminationByKubelet", None)])
def test_only_the_scheduler_taking_the_head_is_a_preemption(why, cause):
    head = pod(conditions=[{"type": "DisruptionTarget", "status": "True", "reason": why, "message": "its words"}])
    seen = diagnose(Facts(cluster=cluster(up=True), pods=[head]))
    assert (seen.phase, seen.cause, seen.reason) == (Phase.FAILED, cause, "its head pod was evicted: its words")


def test_a_cluster_that_was_evicted_and_admitted_again_unseen_is_still_preempted():
    conditions = [{"type": "Admitted", "status": "True"}, {"type": "Evicted", "status": "False", "message": "earlier"}]
    seen = diagnose(Facts(cluster=cluster(up=True), pods=[pod()], workloads=[{"status": {"conditions": conditions}}]))
    assert (seen.phase, seen.cause) == (Phase.FAILED, Cause.PREEMPTED)
