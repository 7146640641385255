"""People sign in through a real provider, from a terminal and with a browser's requests."""

import asyncio
import json
import re
import stat
import sys
import time

import httpx2
import pytest
from joserfc.jwk import OctKey

from raygate import AsyncClient
from raygate.sdk.ray_address import get_job_submission_client_cluster_info
from tests.support.gateway import reaches
from tests.support.provider import CLIENT_SECRET, link_shown_by, log_in, new_key
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.slow


def status_of(gateway, token):
    return gateway.http(token).get("/v1/me").status_code


def test_a_terminal_signs_in_before_and_after_a_key_rotation(site):
    before = site.person("researchers")
    site.provider.rotate_keys()
    after = site.person("researchers")
    for cli in (before, after):
        me = cli.json("whoami")
        assert (me["user"], me["project"], me["role"]) == (cli.user, "research", "member")
        assert cli("run -- echo hello").stdout == "hello\n"
    assert {before.user, after.user} <= set(after.column("ls", "USER"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in after.home.rglob("*.json")} == {0o600}
    assert CLIENT_SECRET not in site.gateway.log and "rgkey_" not in site.gateway.log


def test_login_opens_a_browser_when_no_token_is_piped_in(site):
    cli, account = site.terminal(), site.account("vision")
    opener = cli.write("browser", f"#!{sys.executable}\nimport sys; open('opened', 'w').write(sys.argv[1])")
    opener.chmod(0o700)
    cli.variables["BROWSER"] = str(opener)
    with cli.start(f"login {site.gateway.url}") as process, site.visitor() as visitor:
        link = until(lambda: (cli.folder / "opened").exists() and (cli.folder / "opened").read_text())
        visitor.submit(visitor.sign_in(account, link))
        assert f"as {account}@example.com (member of project vision)" in process.stderr.read()


def test_a_code_is_typed_in_any_form_and_works_once(site):
    cli, account = site.terminal(), site.account("vision")
    with cli.start(f"login {site.gateway.url} --device-code") as process, site.visitor() as visitor:
        code = link_shown_by(process).partition("=")[2]
        page = visitor.sign_in(account, "/sso/device")
        assert "no terminal waits with this code" in visitor.submit(page, code="AAAA-\0AAA").text
        assert visitor.submit(page, code=code, ticket="forged").status_code == 401
        assert visitor.submit(page, code=f" {code.lower().replace('-', ' ')} ").status_code == 200
        assert process.wait(PATIENCE) == 0
        assert visitor.submit(page, code=code).status_code == 400


def test_a_key_is_no_token_and_buys_none_before_its_code_is_entered(site):
    http = site.gateway.http(site.gateway.http("none").post("/v1/sso/device-codes").json()["key"])
    assert http.post("/v1/sso/tokens", json={}).status_code == 409
    key = json.loads((site.person("vision").home / "login.json").read_text())["token"]
    assert status_of(site.gateway, key) == 401


def test_cancelling_in_the_browser_ends_the_command(site):
    with site.terminal().start(f"login {site.gateway.url} --device-code") as process, site.visitor() as visitor:
        visitor.submit(visitor.sign_in(site.account("vision"), link_shown_by(process)), cancel="yes")
        assert "cancelled in the browser" in process.stderr.read()
        assert process.wait(PATIENCE) == 1


def test_a_person_without_a_grant_is_told_whom_to_ask(site):
    cli, account = site.terminal(), site.account("sales")
    with cli.start(f"login {site.gateway.url} --device-code") as process, site.visitor() as visitor:
        page = visitor.sign_in(account, link_shown_by(process))
        for said in (page.text, process.stderr.read()):
            assert f"{account}@example.com has no role in any project here; ask #ml-platform" in said
        assert (page.status_code, process.wait(PATIENCE)) == (403, 1)
    assert not cli.home.exists()


def test_a_person_in_several_projects_switches_between_them(site):
    cli = site.person("researchers", "leads", "readers")
    assert [(each["name"], each["role"]) for each in cli.json("project ls")] == [
        ("research", "admin"),
        ("vision", "viewer"),
    ]
    cli("run -d --id in-research true")
    assert "has the viewer role" in cli.error("run -d --project vision true", code=125)
    assert "no role in project builds, only in research, vision" in cli.error("project use builds")
    cli("project use vision")
    assert "* vision" in re.sub(" +", " ", cli("project ls").stdout)
    assert "does not exist" in cli.error("status in-research")
    cli("status --project research in-research")
    assert site.gateway.client(cli.json("env")["RAY_AUTH_TOKEN"]).me().project == "vision"


def test_an_operators_grant_opens_every_project(site):
    cli = site.person("platform")
    assert cli.json("whoami --project builds")["role"] == "operator"
    assert cli.user in cli.column("user ls -A", "USER")


def test_rays_client_works_with_envs_token_and_logout_ends_it(site):
    cli = site.person("researchers")
    shown = cli("env --json")
    assert "lasts 12h" in shown.stderr and "RAYGATE_TOKEN" not in shown.stdout
    done = cli.shell('eval "$(raygate env)"; ray job submit -- echo through ray; raygate whoami', 2 * PATIENCE)
    assert "through ray" in done.stdout and cli.user in done.stdout, done.stderr
    token = json.loads(shown.stdout)["RAY_AUTH_TOKEN"]
    assert status_of(site.gateway, token) == 200
    cli("logout")
    assert status_of(site.gateway, token) == 401
    assert not list(cli.home.rglob("*.json"))


def test_the_cli_renews_its_token_even_while_it_follows_a_job(start_site):
    site = start_site(token_lifetime="2s")
    cli = site.person("researchers")

    def current_token():
        return json.loads(next((cli.home / "renewed").glob("*.json")).read_text())["token"]

    with cli.start("run --id long -- 'echo before; hold; echo after'") as process:
        assert process.stdout.readline() == "before\n"
        first = current_token()
        until(lambda: status_of(site.gateway, first) == 401)
        site.stand_in.release("long")
        assert (process.stdout.read(), process.wait(PATIENCE)) == ("after\n", 0)
    assert cli.json("whoami")["user"] == cli.user


def test_a_token_that_is_refused_before_its_time_is_replaced(site):
    cli = site.person("researchers")
    cli("ls")
    for kept in (cli.home / "renewed").iterdir():
        kept.write_text(json.dumps(json.loads(kept.read_text()) | {"token": "rg_from_after_the_backup"}))
    assert cli.json("whoami")["user"] == cli.user


def test_calls_side_by_side_share_one_renewal(site, monkeypatch):
    cli = site.person("researchers")
    monkeypatch.setenv("RAYGATE_HOME", str(cli.home))

    async def ask_at_once():
        async with AsyncClient() as client:
            return await asyncio.gather(*(client.me() for _ in range(20)))

    assert {me.user for me in asyncio.run(ask_at_once())} == {cli.user}
    # One is from the login, which knew no project yet.
    assert site.gateway.client().offboard_user(cli.user, dry_run=True).tokens == 2


def test_rays_client_finds_a_sign_on_by_its_address(site, monkeypatch):
    cli = site.person("researchers")
    monkeypatch.setenv("RAYGATE_HOME", str(cli.home))
    token = get_job_submission_client_cluster_info("default").headers["Authorization"].removeprefix("Bearer ")
    assert site.gateway.client(token).me().user == cli.user and status_of(site.gateway, token) == 200


def test_a_replayed_or_foreign_state_is_refused(site):
    account = site.account("vision")
    with site.visitor() as visitor, site.visitor() as other:
        callback = visitor.up_to_the_callback(account)
        assert "did not begin in this browser" in other.get(callback).text
        assert "did not begin in this browser" in visitor.get(callback.replace("state=", "state=x")).text
        other.cookies = httpx2.Cookies(visitor.cookies)
        assert account in visitor.get(callback).raise_for_status().text
        for replaying, words in ((visitor, "has ended"), (other, "was used already")):
            replay = replaying.get(callback)
            assert (replay.status_code, words in replay.text) == (400, True)
        assert other.get("/").status_code == 401


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"iss": "https://elsewhere.example.com"}, "issuer is wrong"),
        ({"aud": "another-client"}, "audience is wrong"),
        ({"exp": int(time.time()) - 120}, "has expired"),
        ({"exp": None}, "lacks the claim exp"),
        ({"nonce": "another"}, "for another sign-in"),
        ({"key": new_key()}, "signature is not by"),
        ({"key": OctKey.import_key(CLIENT_SECRET * 2), "header": {"alg": "HS256"}}, "algorithm is not allowed"),
        ({"sub": "somebody-else"}, "for somebody else"),
        ({}, None),
    ],
)
def test_a_faulty_identity_token_signs_nobody_in(site, fault, words):
    account = site.account("vision")
    with site.visitor() as visitor:
        to_provider = visitor.get("/sso", follow_redirects=False).next_request.url
        assert to_provider.params["code_challenge_method"] == "S256"
        site.provider.change(
            idToken=site.provider.token(**{"sub": account, "nonce": to_provider.params["nonce"]} | fault)
        )
        try:
            page = visitor.sign_in(account, to_provider)
        finally:
            site.provider.change(idToken=None)
        assert (words or account) in page.text
        assert visitor.get("/").status_code == (401 if words else 200)


def test_a_name_belongs_to_one_account(site):
    owner = site.account("vision", email="Shared@Example.com")
    for account, words in (
        (owner, "shared@example.com"),
        (site.account("vision", email="shared@example.com"), "belongs to another account"),
        (site.account("vision", email_verified=False), "has not verified"),
        (site.account("vision", email="<b>x</b>"), "gave no email that can name a user"),
        ("unknown", "did not sign you in (access_denied)"),
    ):
        with site.visitor() as visitor:
            page = visitor.sign_in(account)
            assert (page.status_code, words in page.text) == (200 if account == owner else 403, True)
    site.provider.put(owner, "vision", email="renamed@example.com")
    with site.visitor() as visitor:
        assert "shared@example.com" in visitor.sign_in(owner).text


def test_signing_in_leads_back_to_the_gateway_only(site):
    with site.visitor() as visitor:
        callback = visitor.up_to_the_callback(site.account("vision"), "/sso?then=//example.com/queues")
        assert visitor.get(callback, follow_redirects=False).headers["Location"] == "/example.com/queues"


def test_offboarding_a_person_ends_their_sign_ins_and_bars_new_ones(site):
    cli, operator = site.person("researchers", "vision"), site.gateway.client()
    token = cli.json("env")["RAY_AUTH_TOKEN"]
    job = site.gateway.client(project="vision").job(cli("run -d --project vision hold").stdout.strip())
    reaches(job, "running")
    assert operator.offboard_user(cli.user).projects == ["research", "vision"]
    assert job.wait().reason == f"{cli.user} was offboarded by admin"
    assert status_of(site.gateway, token) == 401
    assert "raygate login" in cli.error("ls")
    site.provider.put(cli.account, "researchers", email="new-address@example.com")
    with site.visitor() as visitor:
        assert "was offboarded; ask #ml-platform" in visitor.sign_in(cli.account).text
    operator.restore_user(cli.user)
    assert status_of(site.gateway, token) == 401
    assert "logged in" in log_in(cli, site.provider, site.gateway, cli.account)


def test_a_person_is_signed_out_everywhere(site):
    lost, kept = site.person("vision"), site.terminal()
    log_in(kept, site.provider, site.gateway, lost.account)
    assert "takes the operator role" in site.person("leads").error(f"user logout {lost.user}")
    with site.visitor() as visitor:
        visitor.sign_in(lost.account).raise_for_status()
        kept(f"user logout {lost.user}")
        assert visitor.get("/").status_code == 401
    assert "sign in again" in lost.error("ls") and "sign in again" in lost.error("env")
