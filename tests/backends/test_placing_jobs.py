"""Which cluster a job gets, through a real gateway."""

import pytest

from raygate.sdk.errors import Invalid
from tests.support.gateway import reaches
from tests.support.waiting import PATIENCE, until


@pytest.mark.slow
def test_two_teams_on_one_attached_cluster_each_have_their_quota_and_priorities(start_attached, tmp_path):
    teams = ("red", "blue")
    gateway = start_attached(
        {
            "queues": {team: {"quota": {"default": {"cpu": 1}}} for team in teams},
            "projects": {team: {"queues": [team]} for team in teams},
        }
    )
    red, blue = (gateway.client(gateway.token_for("member", team)) for team in teams)
    order, sign = tmp_path / "order", tmp_path / "go-on"
    holder = red.submit(f"until [ -e {sign} ]; do sleep 0.1; done")
    until(lambda: holder.info().attempts, "its admission")
    low, high = (red.submit(f"echo {name} >>{order}", priority=n) for name, n in (("low", 1), ("high", 2)))

    assert blue.submit(f"echo blue >>{order}").wait(PATIENCE).state == "succeeded"
    assert "queue red lacks cpu" in high.info().reason
    sign.touch()
    assert low.wait(PATIENCE).state == "succeeded"
    assert order.read_text().split() == ["blue", "high", "low"]


def test_an_unknown_python_version_is_refused_with_those_that_exist(start_gateway, tmp_path):
    gateway = start_gateway(
        {
            "backends": {"kube": {"type": "kuberay", "kubeconfig": str(tmp_path / "none")}},
            "profiles": {"old": {"images": {"3.10": "ray:py310"}}, "new": {"image": "ray:py312", "python": "3.12"}},
        }
    )
    client = gateway.client()
    with pytest.raises(Invalid, match=r"Python 3\.1 \(there is: 3\.10, 3\.12\)"):
        client.submit("true", python="3.1")
    assert list(client.jobs()) == []
    assert client.forecast("true", python="3.12").profile == "new"


@pytest.mark.ray
@pytest.mark.slowest
def test_a_warm_cluster_serves_only_the_same_project_and_shape(start_gateway):
    gateway = start_gateway(
        {
            "backends": {"local": {"type": "local", "cpu": 8}},
            "profiles": {"default": {"shared": False}},
            "projects": {"other": {}},
        }
    )
    client = gateway.client()
    first, second = (client.submit("true", cpus=1).wait(PATIENCE) for _ in range(2))
    assert (first.state, second.state, second.cluster) == ("succeeded", "succeeded", first.cluster)

    larger = reaches(client.submit("true", cpus=2), "starting")
    assert client.cluster(larger.cluster).resources == {"cpu": 2}
    stranger = reaches(gateway.client(project="other").submit("true", cpus=1), "starting")
    assert len({first.cluster, larger.cluster, stranger.cluster}) == 3
