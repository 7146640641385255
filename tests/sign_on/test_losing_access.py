"""What the provider says later, and what holds while it says nothing."""

from contextlib import closing, contextmanager

import pytest

from raygate.sdk.errors import RaygateError
from raygate.server.settings import read_config
from raygate.services.access.membership import has_access
from tests.support.provider import log_in
from tests.support.storage import database_of
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(start_site):
    return start_site(recheck="0.5s")


def may_submit(site, user, project):
    with closing(database_of(site.gateway)) as db, db.maintenance(snapshot=True) as tx:
        return has_access(tx, read_config(site.gateway.config_file), user, project)


def role_of(site, token, project=None):
    try:
        return site.gateway.client(token, project=project).me().role
    except RaygateError as refusal:
        return str(refusal)


@contextmanager
def changed(provider, **settings):
    provider.change(**settings)
    try:
        yield
    finally:
        provider.change(**{name: not value for name, value in settings.items()})


def test_someone_removed_at_the_provider_loses_everything(site):
    cli = site.person("researchers")
    token = cli.json("env")["RAY_AUTH_TOKEN"]
    cli("schedule set yearly --cron @yearly -- true")
    with site.visitor() as visitor, cli.start("run -- 'echo began; hold'") as following:
        visitor.sign_in(cli.account).raise_for_status()
        assert following.stdout.readline() == "began\n"
        assert may_submit(site, cli.user, "research")
        site.provider.remove(cli.account)
        assert following.wait(PATIENCE) != 0
        assert visitor.get("/").status_code == 401
    assert "sign in again" in role_of(site, token)
    assert "raygate login" in cli.error("ls")
    assert not may_submit(site, cli.user, "research")
    with pytest.raises(RaygateError, match="may no longer submit"):
        site.gateway.client(project="research").run_schedule("yearly")


def test_roles_follow_the_groups_through_a_key_rotation(site):
    cli = site.person("researchers", "vision")
    token = cli.json("env")["RAY_AUTH_TOKEN"]
    with site.visitor() as visitor:
        visitor.sign_in(cli.account).raise_for_status()
        site.provider.rotate_keys()
        site.provider.put(cli.account, "readers")
        until(lambda: role_of(site, token, "vision") == "viewer")
        assert "<b>vision</b>" in visitor.get("/").raise_for_status().text
    assert "no role in project research, only in vision" in cli.error("ls")
    assert not may_submit(site, cli.user, "research") and not may_submit(site, cli.user, "vision")
    cli("project use vision")
    site.provider.put(cli.account)
    until(lambda: "ask #ml-platform" in role_of(site, token, "vision"))


def test_roles_follow_the_grants_without_the_provider(start_site):
    site = start_site()
    token = site.person("researchers").json("env")["RAY_AUTH_TOKEN"]
    site.gateway.reconfigure(site.config(grants=[{"group": "researchers", "project": "research", "role": "viewer"}]))
    assert role_of(site, token) == "viewer"
    site.gateway.reconfigure({key: section for key, section in site.config().items() if key != "sso"})
    assert "sign-in has ended" in role_of(site, token)


def test_tokens_and_the_operators_file_work_while_the_provider_is_down(site):
    cli, made = site.person("researchers"), site.gateway.token_for("robot", "research")
    with changed(site.provider, down=True), site.visitor() as visitor:
        site.gateway.stop()
        site.gateway.start()
        until(lambda: f"cannot recheck {cli.user}" in site.gateway.log)
        page = visitor.get("/sso")
        assert (page.status_code, "cannot be reached" in page.text) == (503, True)
        assert role_of(site, made) == role_of(site, cli.json("env")["RAY_AUTH_TOKEN"]) == "member"
        assert role_of(site, site.gateway.token) == "operator"
        site.terminal()(f"login {site.gateway.url}", stdin=made)
    site.provider.put(cli.account, "leads")
    until(lambda: cli.json("whoami")["role"] == "admin")


def test_access_that_cannot_be_confirmed_lapses_but_schedules_go_on(start_site):
    site = start_site(recheck="1s")
    with changed(site.provider, refreshTokens=False):
        cli = site.person("researchers")
    assert f"no refresh token for {cli.user}" in site.gateway.log
    token = cli.json("env")["RAY_AUTH_TOKEN"]
    site.gateway.reconfigure(site.config(recheck="1s", session_lifetime="2s"))
    until(lambda: "has not confirmed" in role_of(site, token))
    assert "has not confirmed" in cli.error("env")
    assert may_submit(site, cli.user, "research")
    site.gateway.reconfigure(site.config())
    log_in(cli, site.provider, site.gateway, cli.account)
    cli("ls")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda sso, folder: {"issuer": sso["issuer"] + "/"}, "calls itself"),
        (lambda sso, folder: {"issuer": sso["issuer"] + "/realm"}, "answered 404"),
        (lambda sso, folder: {"ca_file": None}, "CERTIFICATE_VERIFY_FAILED"),
        (lambda sso, folder: {"client_secret_file": str(folder / "missing")}, "cannot read sso.client_secret_file"),
    ],
)
def test_a_mistake_in_the_settings_is_named(site, tmp_path, mistake, words):
    right = site.gateway.config
    site.gateway.reconfigure(site.config(**mistake(right["sso"], tmp_path)))
    with site.visitor() as visitor:
        page = visitor.get("/sso")
    site.gateway.reconfigure(right)
    assert (page.status_code, words in page.text) == (503, True)
