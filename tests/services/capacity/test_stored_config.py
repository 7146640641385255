"""One configuration for all replicas: `raygate config`."""

from dataclasses import replace

import pytest
import yaml

from raygate.backends.local.machine import this_machine
from raygate.domain.configuration import stored as stored_config
from raygate.domain.configuration.loading import load_config
from raygate.domain.errors import Invalid
from tests.support.terminal import Terminal
from tests.support.waiting import until

MACHINE = replace(this_machine(), cpu=8)
SSO = {"issuer": "https://login.example.com", "client_id": "raygate"}
FILE = {
    "server": {"port": 9000},
    "backends": {"local": {"type": "local", "cpu": 8}},
    "projects": {"default": {"run_as": "nobody"}, "lab": {"run_as": "lab", "storage": "/data/lab"}},
    "sso": SSO | {"client_secret_file": "/etc/secret"},
}


def stored(data):
    file = load_config(FILE, MACHINE)
    return stored_config.over_file(stored_config.storable(data, file, MACHINE), file, MACHINE, "")


def quota(cpu):
    return {"queues": {"default": {"quota": {"default": {"cpu": cpu}}}}}


def test_the_servers_own_file_can_be_applied_and_so_can_what_is_shown():
    file = load_config(FILE | quota({"nominal": "500m"}) | {"profiles": {"a": {"idle_timeout": "90s"}}}, MACHINE)
    assert stored(FILE) == load_config(FILE, MACHINE)
    assert stored(stored_config.as_data(file)) == file


@pytest.mark.parametrize(
    ("key", "data"),
    [
        ("server", {"server": {"key_file": "/etc/shadow"}}),
        ("backends", {"backends": {"local": {"type": "local", "env": {"PATH": "/tmp"}}}}),
        ("projects.lab.run_as", {"projects": {"lab": {"run_as": "root"}}}),
        ("projects.lab.run_as", {"projects": {"lab": {"run_as": None}}}),
        ("projects.new.storage", {"projects": {"new": {"storage": "/etc"}}}),
        ("sso.ca_file", {"sso": SSO | {"ca_file": "/etc/other"}}),
    ],
)
def test_what_names_the_gateways_machine_cannot_be_stored(key, data):
    with pytest.raises(Invalid, match=f"^{key} is about the gateway's machine"):
        stored(data)


def test_a_new_project_or_provider_gains_nothing_of_the_machine():
    config = stored({"projects": {"new": None, "lab": None}, "sso": SSO | {"issuer": "https://other.example.com"}})
    assert [config.projects[name].run_as for name in ("new", "lab")] == ["nobody", "lab"]
    assert config.sso.client_secret_file is None


def test_check_needs_no_server(tmp_path):
    terminal = Terminal(tmp_path)
    terminal.write("good.yaml", "\ufeffqueues:\r\n  a: {quota: {default: {cpu: 1}}}\r\n")
    terminal.write("bad.yaml", "projects: {lab: {queues: [defalt]}}")
    assert "is valid" in terminal("config check good.yaml").stderr
    assert "projects.lab.queues: unknown queue 'defalt'" in terminal.error("config check bad.yaml")


@pytest.fixture
def operator(start_gateway, tmp_path):
    gateway = start_gateway({"backends": {"local": {"type": "local", "cpu": 8}}} | quota(4)).hold_queues()
    return gateway, Terminal(tmp_path, gateway), tmp_path / "work" / "new.yaml"


def nominal(gateway):
    return gateway.client().queues()[0].quota[0].nominal


def test_apply_stores_versions_that_win_over_the_file_and_outlast_a_restart(operator):
    gateway, terminal, file = operator
    for name, cpus in (("small", 1), ("large", 3), ("large-too", 3)):
        gateway.client().submit("true", id=name, cpus=cpus)
    file.write_text(yaml.safe_dump(quota(2)))
    said = terminal("config diff new.yaml").stdout
    assert "~ queues.default.quota.default.cpu.nominal: 4.0 -> 2.0" in said
    assert said.splitlines()[-1].split()[:3] == ["default", "large", "2"]
    assert nominal(gateway) == 4

    assert "version 1" in terminal("config apply new.yaml").stderr
    assert nominal(gateway) == 2
    assert "stored already" in terminal("config apply new.yaml").stderr
    file.write_text("queues: {default: {quota: {nowhere: {cpu: 1}}}}")
    assert "unknown flavor 'nowhere'" in terminal.error("config apply new.yaml")
    gateway.client().apply_config(quota(1))
    file.write_text(terminal("config show --version 1").stdout)
    assert "version 3" in terminal("config apply new.yaml").stderr

    gateway.stop()
    gateway.write_config(gateway.config | quota(6))
    assert nominal(gateway.start()) == 2
    terminal("config reset")
    assert nominal(gateway) == 6
    assert [line.split()[0] for line in terminal("config history").stdout.splitlines()[1:]] == list("4321")


def test_a_refused_reload_shows_to_operators_until_it_is_mended(operator):
    gateway, terminal, _ = operator
    good, http = gateway.config, gateway.http()
    gateway.write_config(good | {"queus": {}})
    assert "queus" in until(lambda: gateway.client().me().config_problem)
    assert "queus" in terminal("queue ls").stderr
    assert "raygate_config_refused 1.0" in http.get("/metrics").text
    browser = gateway.http()
    del browser.headers["Authorization"]
    assert "queus" in browser.get(gateway.client().sign_in_link(), follow_redirects=True).text
    assert gateway.client(gateway.token_for("member")).me().config_problem is None

    gateway.client().apply_config(quota(3))
    assert nominal(gateway) == 3
    gateway.write_config(good)
    until(lambda: "raygate_config_refused 0.0" in http.get("/metrics").text)
