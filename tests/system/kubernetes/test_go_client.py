"""Jobs through KubeRay's own dashboard client."""

from functools import partial

import pytest

from tests.support.waiting import until
from tests.system.kubernetes.go_client import GoClientError, call_go_client
from tests.system.kubernetes.kube import unique
from tests.system.kubernetes.prepared import configuration, serving


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("gateway"), configuration(unique("go"))) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def go(gateway):
    return partial(call_go_client, gateway)


def reaches(go, job_id, status):
    until(lambda: go("info", job_id)["status"] == status, lambda: f"{status}: {go('info', job_id)}")
    return go("info", job_id)


def test_it_submits_reads_lists_stops_and_deletes_without_waiting_for_the_cluster(go):
    environment = "env_vars: {WORD: hello}"
    assert go("submit", "quick", entrypoint="echo $WORD", runtimeEnvYAML=environment, metadata={"a": "b"}) == "quick"
    go("submit", "endless", entrypoint="sleep 1000", entrypointNumCpus=0.1)
    go("submit", "unwanted", entrypoint="true")
    assert go("info", "quick")["status"] == "PENDING"
    go("stop", "unwanted")

    quick = reaches(go, "quick", "SUCCEEDED")
    assert (quick["entrypoint"], quick["metadata"]) == ("echo $WORD", {"a": "b"})
    assert 0 < quick["start_time"] <= quick["end_time"]
    assert go("logs", "quick") == "hello\n"
    reaches(go, "endless", "RUNNING")
    go("stop", "endless")
    reaches(go, "endless", "STOPPED")
    go("stop", "quick")

    listed = {job["submission_id"]: job["status"] for job in go("list")}
    assert listed.items() >= {"quick": "SUCCEEDED", "endless": "STOPPED", "unwanted": "STOPPED"}.items()
    go("delete", "endless")
    assert "endless" not in [job["submission_id"] for job in go("list")]


def test_it_recognises_a_duplicate_a_missing_job_and_a_refusal(go):
    go("submit", "twice", entrypoint="true")
    with pytest.raises(GoClientError, match="submission ID 'twice' already used"):
        go("submit", "twice", entrypoint="true")
    with pytest.raises(GoClientError, match="does not exist on the cluster"):
        go("info", "missing")
    assert go("logs", "missing") is None
    for call in ("info", "logs"):  # It would take an error in JSON for an empty job or log.
        with pytest.raises(GoClientError):
            go(call, "twice", token="wrong")
