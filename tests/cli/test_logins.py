"""Several saved logins, whoami, and projects."""

import json

import pytest

from tests.support.terminal import Terminal


@pytest.fixture
def laptop(tmp_path):
    return Terminal(tmp_path)


def test_logins_are_kept_side_by_side(laptop, new_user, held):
    first, second = new_user(user="first"), new_user("viewer", user="second")
    laptop(f"login {held.url}", stdin=first.token)
    laptop(f"login {held.url} --name ../Look/only", stdin=second.token)
    name = f"{first.project}@127.0.0.1:{held.port}"
    assert [(each["name"], each["current"]) for each in laptop.json("switch")] == [
        ("../Look/only", True),
        (name, False),
    ]
    assert second.token not in laptop("switch --json").stdout
    assert laptop.json("whoami") == {
        "user": "second",
        "project": second.project,
        "role": "viewer",
        "gateway": held.url,
        "login": "../Look/only",
    }
    assert "did you mean" in laptop.error("switch look/only")
    laptop(f"switch {name}")
    assert laptop.column("project ls", "PROJECT") == [first.project]
    assert "now second, viewer" in laptop(f"project use {second.project}").stderr
    assert "only an operator" in laptop.error("project use default")
    assert "RAYGATE_TOKEN is set" in laptop(f"switch {name}", RAYGATE_TOKEN=second.token).stderr
    assert json.loads(laptop("whoami --json", RAYGATE_TOKEN=second.token).stdout)["project"] == second.project

    assert "still saved, for `raygate switch`: ../Look/only" in laptop("logout").stderr
    assert "no gateway is set up" in laptop.error("ls")
    assert laptop.json(f"whoami --address {held.url}")["user"] == "second"
    laptop("logout --all")
    assert not list(laptop.home.rglob("*.json"))


def test_a_login_that_a_release_saved_is_kept_too(laptop, cli, held):
    laptop.home.mkdir()
    (laptop.home / "login.json").write_text(json.dumps({"address": held.url, "token": cli.token, "ca_file": None}))
    laptop(f"login {held.url}", stdin=held.token)
    laptop(f"switch 127.0.0.1:{held.port}")
    assert laptop.json("whoami")["project"] == cli.project


def test_an_operator_chooses_a_project_for_good(laptop, held):
    assert "no login is saved" in laptop.error("project use team-1")
    laptop(f"login {held.url}", stdin=held.token)
    assert "did you mean" in laptop.error("project use teem-1")
    laptop("project use team-1")
    assert (laptop.json("whoami")["project"], laptop.json("whoami --project team-2")["project"]) == ("team-1", "team-2")


def test_a_device_code_needs_single_sign_on(laptop, held):
    assert "has no single sign-on" in laptop.error(f"login {held.url} --device-code")
