import pytest

from raygate.domain.errors import Invalid
from tests.backends.configs import configure
from tests.support.stand_in import roomy
from tests.support.waiting import until


def keeping(*projects):
    profiles = {"default": {"keep_warm": list(projects), "idle_timeout": 0, "scope": "project"}}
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


def test_a_warm_cluster_goes_to_the_first_user_who_needs_one_and_is_replaced(start_gateway, stand_in):
    gateway = start_gateway(roomy({"profiles": {"default": {"keep_warm": ["default"]}}}), prepare=stand_in.prepare)
    ada, bo = (gateway.client(gateway.token_for(user)) for user in ("ada", "bo"))

    def unclaimed():
        [name] = until(lambda: [each.name for each in ada.clusters() if each.state == "ready" and each.user is None])
        return name

    first = unclaimed()
    assert ada.submit("true").wait().cluster == first
    second = unclaimed()
    assert ada.submit("true").wait().cluster == first
    assert bo.submit("true").wait().cluster == second
    third = unclaimed()
    assert {each.name: each.user for each in ada.clusters()} == {first: "ada", second: "bo", third: None}


def test_a_cluster_that_colleagues_have_shared_goes_to_no_one_user(start_gateway, stand_in):
    profile = {"keep_warm": ["default"], "idle_timeout": 600}
    gateway = start_gateway(roomy({"profiles": {"default": profile | {"scope": "project"}}}), prepare=stand_in.prepare)
    ada, bo = (gateway.client(gateway.token_for(user)) for user in ("ada", "bo"))
    used = ada.submit("true").wait().cluster
    gateway.reconfigure(roomy({"profiles": {"default": profile}}))
    assert used not in (bo.submit("true").wait().cluster, ada.submit("true").wait().cluster)


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"keep_warm": ["defalt"]}, "did you mean 'default'"),
        ({"keep_warm": ["default"], "shared": False}, "needs `shared: true`"),
    ],
)
def test_what_cannot_be_kept_warm_is_refused(profile, words):
    with pytest.raises(Invalid, match=f"profiles.default.keep_warm: .*{words}"):
        configure(profiles={"default": profile})
