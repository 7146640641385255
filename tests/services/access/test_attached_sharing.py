"""Which projects and users an attached cluster serves."""

import pytest

from raygate.domain.capacity.placement import place
from raygate.domain.capacity.planning import Submitter
from raygate.domain.configuration.stored import as_data, over_file
from raygate.domain.errors import Invalid
from raygate.domain.jobs.specs import JobSpec
from tests.backends.configs import MACHINE, configure
from tests.support.gateway import reaches
from tests.support.waiting import until

LAB = {"type": "attached", "url": "http://127.0.0.1:9"}
TWO = {"research": {}, "vision": {}}


def served(config):
    def is_placed(project):
        try:
            return place(config, JobSpec(command="true"), project, project, Submitter("ada"))
        except Invalid as refusal:
            assert f"does not serve project {project}" in str(refusal)

    return list(filter(is_placed, config.projects))


def a_queue_each(first, second):
    return {
        "backends": {"a": first, "b": second},
        "flavors": {name: {"backend": name} for name in "ab"},
        "queues": {name: {"quota": {name: {}}} for name in "ab"},
        "projects": {"research": {"queues": ["a"]}, "vision": {"queues": ["b"]}},
    }


@pytest.mark.parametrize(
    ("named", "projects", "expected"),
    [
        ([], {}, ["default"]),
        ([], {"research": {}}, ["research"]),
        (["research"], TWO, ["research"]),
        (["vision", "research"], TWO, ["research", "vision"]),
        (["default", "research"], TWO, ["default", "research"]),
    ],
)
def test_it_serves_its_one_project_or_those_that_it_names(named, projects, expected):
    config = configure(backends={"lab": LAB | {"projects": named}}, projects=projects)
    assert served(config) == served(over_file(as_data(config), config, MACHINE, "")) == expected


@pytest.mark.parametrize(
    ("projects", "line"),
    [(TWO, "research, vision"), ({"default": {"secrets": ["KEY"]}, "research": {}}, "default, research")],
)
def test_two_projects_are_refused_with_the_line_to_add(projects, line):
    with pytest.raises(Invalid, match=rf"backends.lab: .* add `projects: \[{line}\]`"):
        configure(backends={"lab": LAB}, projects=projects)


def test_a_project_whose_profiles_lead_elsewhere_does_not_count():
    config = configure(
        backends={"lab": LAB, "local": {"type": "local"}},
        flavors={name: {"backend": name} for name in ("lab", "local")},
        profiles={"default": {}, "here": {"flavors": ["local"]}},
        projects={"research": {}, "vision": {"profiles": ["here"]}},
    )
    options = {name: list(place(config, JobSpec(command="true"), name, name).options) for name in config.projects}
    assert options == {"default": ["local"], "research": ["lab", "local"], "vision": ["local"]}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"url": "http://127.0.0.1:8265"}, {"url": "ray://localhost:10001"}),
        ({"url": "https://ray.example.com"}, {"url": "https://Ray.Example.com:443/"}),
        ({"ray_cluster": "lab"}, {"ray_cluster": "lab", "namespace": "default"}),
    ],
)
def test_two_back_ends_with_one_address_are_one_cluster(first, second):
    def both(one, other):
        return configure(**a_queue_each({"type": "attached"} | first | one, {"type": "attached"} | second | other))

    named = {"projects": list(TWO)}
    for one, other in [({}, {}), (named, {}), ({"projects": ["research"]}, {"projects": ["vision"]})]:
        with pytest.raises(Invalid, match=r"same cluster as back end .* add `projects: \[research, vision\]`"):
            both(one, other)
    with pytest.raises(Invalid, match="each needs the same `user`"):
        both(named | {"user": "ada"}, named)
    assert served(both(named, named)) == list(TWO)
    assert served(configure(**a_queue_each({"type": "attached"} | first, LAB))) == list(TWO)


def test_a_users_own_cluster_takes_their_personal_secrets_and_nobody_elses_jobs():
    config, spec = configure(backends={"lab": LAB | {"user": "ada"}}), JobSpec(command="true")
    assert (
        place(config, spec, "default", "default", Submitter("ada", ("KEY",))).options["default"].cluster.user == "ada"
    )
    for other in (Submitter("bo"), Submitter()):
        with pytest.raises(Invalid, match="runs only the jobs of ada"):
            place(config, spec, "default", "default", other)


def test_a_stored_configuration_that_shares_it_leaves_a_way_out(start_gateway, stand_in):
    lab = stand_in.attached()
    gateway = start_gateway({"backends": {"lab": lab}})
    refusal = gateway.http().put("/v1/config", json={"content": {"projects": TWO}})
    assert (refusal.status_code, "add `projects: [research, vision]`" in refusal.text) == (400, True)

    gateway.reconfigure({"backends": {"lab": lab | {"projects": list(TWO)}}})
    gateway.http().put("/v1/config", json={"content": {"projects": TWO}}).raise_for_status()
    gateway.stop()
    gateway.write_config({"backends": {"lab": lab}})
    assert "add `projects: [research, vision]`" in gateway.start().log

    gateway.reconfigure({"backends": {"lab": lab | {"projects": list(TWO)}}})
    assert gateway.client(project="vision").submit("true").wait().state == "succeeded"


@pytest.mark.parametrize(("project", "settings"), [("research", {}), ("default", {"user": "ada"})])
def test_whoever_takes_it_over_waits_for_the_jobs_that_run_there(start_gateway, stand_in, project, settings):
    lab = stand_in.attached(projects=[])
    gateway = start_gateway({"backends": {"lab": lab}})
    reaches(earlier := gateway.client().submit("hold"), "running")
    gateway.reconfigure({"backends": {"lab": lab | settings}, "projects": {project: {}}})
    later = gateway.client(gateway.token_for("ada", project)).submit("true")
    until(lambda: "whose jobs still run on it" in later.info().reason, later.info)
    assert len(stand_in.ledger("submit")) == 1
    stand_in.release()
    assert (earlier.wait().state, later.wait().state) == ("succeeded", "succeeded")
