import pytest

from raygate.domain.errors import Invalid
from tests.backends.configs import configure
from tests.support.stand_in import roomy
from tests.support.waiting import until


def keeping(*projects):
    profiles = {"default": {"keep_warm": list(projects), "idle_timeout": 0}}
    return roomy({"profiles": profiles, "projects": {"other": {}}})


def test_a_cluster_starts_before_any_job_and_stays_until_the_profile_lets_it_go(start_gateway, stand_in):
    stand_in.tune(start_seconds=0.3)
    gateway = start_gateway(keeping("default"), prepare=stand_in.prepare)
    client = gateway.client()
    [warm] = until(lambda: [cluster.name for cluster in client.clusters() if cluster.state == "ready"])
    assert client.submit("true", cpus=2).wait().cluster == warm

    other = gateway.client(gateway.token_for("user", "other"))
    assert other.submit("true").wait().cluster != warm
    until(lambda: not other.clusters())
    assert (stand_in.clusters(), client.submit("true").wait().cluster) == ([warm], warm)

    client.delete_cluster(warm)
    gateway.reconfigure(keeping("default", "other"))
    until(lambda: len(set(stand_in.clusters()) - {warm}) == 2)
    gateway.reconfigure(keeping())
    until(lambda: not stand_in.clusters())


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"keep_warm": ["defalt"]}, "did you mean 'default'"),
        ({"keep_warm": ["default"], "shared": False}, "needs `shared: true`"),
        ({"keep_warm": ["default"], "scope": "user"}, "`scope: project`"),
    ],
)
def test_what_cannot_be_kept_warm_is_refused(profile, words):
    with pytest.raises(Invalid, match=f"profiles.default.keep_warm: .*{words}"):
        configure(profiles={"default": profile})
