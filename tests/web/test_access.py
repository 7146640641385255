"""Signing in, and who may see and do what."""

import re

import httpx2
import pytest

PAGES = ["/", "/queues", "/clusters", "/programs", "/serve", "/tokens"]


def sign_in(browser, token, **form):
    return browser.post("/sign-in", data={"token": token, **form})


def waiting_job(site, token=None, **options):
    return site.client(token).submit("true", queue="closed", **options)


@pytest.mark.parametrize("path", [*PAGES, "/jobs/a", "/jobs/a/log", "/jobs/a/log/1", "/jobs/a/result", "/programs/a/b"])
def test_a_stranger_is_asked_to_sign_in(stranger, path):
    answer = stranger.get(path)
    assert answer.status_code == 401
    assert f'name="then" value="{path}"' in answer.text


def test_every_page_has_a_strict_policy_and_nothing_that_it_forbids(site, stranger):
    operator = site.http()
    pages = [operator.get(path) for path in [*PAGES, f"/jobs/{waiting_job(site).id}"]]
    assert [page.status_code for page in pages] == [200] * len(pages)
    for page in [*pages, stranger.get("/"), operator.get("/jobs/missing")]:
        policy = page.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert page.headers["cache-control"] == "no-store"
        assert not re.search(r"<style|<script>| style=| on[a-z]+=|(src|href)=\"(https?:)?//", page.text)


def test_the_cookie_is_guarded_holds_no_token_and_opens_only_the_pages(site, stranger):
    cookie = sign_in(stranger, f" {site.token}\n").headers["set-cookie"]
    assert {"HttpOnly", "SameSite=lax"} <= set(cookie.split("; "))
    assert site.token not in cookie
    assert stranger.get("/").status_code == 200
    [session] = stranger.cookies.values()
    for path in ("/v1/me", "/api/jobs/", "/apps/default/"):
        assert stranger.get(path).status_code == 401
    assert site.http(session).get("/v1/me").status_code == 401


def test_the_cookie_is_secure_behind_a_proxy_that_ends_tls(site, stranger):
    stranger.headers.update({"Origin": "https://gateway.test", "X-Forwarded-Host": "gateway.test"})
    assert "Secure" in sign_in(stranger, site.token).headers["set-cookie"].split("; ")


def test_a_wrong_token_is_refused_and_not_repeated(stranger):
    answer = sign_in(stranger, "rg_mistyped")
    assert answer.status_code == 401
    assert "does not know this token" in answer.text
    assert "rg_mistyped" not in answer.text
    assert not stranger.cookies


@pytest.mark.parametrize(
    "then", ["/jobs/a%20b?attempt=2", "//elsewhere.test", "/\\elsewhere.test", "/\t/elsewhere.test"]
)
def test_signing_in_leads_on_within_the_gateway(site, stranger, then):
    location = sign_in(stranger, site.token, then=then).headers["location"]
    assert re.match(r"/[\w%]", location)
    assert location == then or "elsewhere" in then


def test_signing_out_ends_the_session_itself(site, stranger):
    sign_in(stranger, site.token)
    copied = httpx2.Cookies(stranger.cookies)
    stranger.post("/sign-out")
    assert not stranger.cookies
    stranger.cookies = copied
    assert "session has ended" in stranger.get("/").text


def test_a_session_ends_with_its_token(site, stranger):
    made = site.client().create_token("leaver")
    sign_in(stranger, made.token)
    assert stranger.get("/").status_code == 200
    site.client().revoke_token(made.id)
    assert "was revoked" in stranger.get("/").text


def test_a_link_signs_in_once_with_its_makers_rights(site, stranger):
    link = site.client(site.token_for("reader", role="viewer")).sign_in_link()
    as_cookie = {
        "Cookie": f"{sign_in(stranger, site.token).headers['set-cookie'].partition('=')[0]}={link.rpartition('/')[2]}"
    }
    stranger.cookies.clear()
    assert stranger.get("/", headers=as_cookie).status_code == 401
    assert "Another site" in stranger.get(link, headers={"Sec-Fetch-Site": "cross-site"}).text
    assert not stranger.cookies

    assert "<b>reader</b>, viewer" in stranger.get(link, follow_redirects=True).text
    stranger.cookies.clear()
    assert "used already" in stranger.get(link).text


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": "null"},
        {"Origin": "http://elsewhere.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_change_must_come_from_our_own_page(site, stranger, headers):
    job = waiting_job(site)
    sign_in(stranger, site.token)
    del stranger.headers["Origin"]
    assert stranger.post(f"/jobs/{job.id}/stop", headers=headers).status_code == 403
    assert job.info().state == "queued"
    assert stranger.post(f"/jobs/{job.id}/stop", headers={"Sec-Fetch-Site": "same-origin"}).status_code == 303
    assert job.info().state == "stopped"


@pytest.mark.parametrize(("role", "may_stop"), [("viewer", False), ("member", False), ("admin", True)])
def test_a_page_offers_and_does_only_what_the_role_may(site, role, may_stop):
    job, browser = waiting_job(site), site.http(site.token_for("colleague", role=role))
    assert ("Stop the job" in browser.get(f"/jobs/{job.id}").text) is may_stop
    assert browser.post(f"/jobs/{job.id}/stop").status_code == (303 if may_stop else 403)
    assert browser.get("/tokens").status_code == (200 if role == "admin" else 403)
    assert browser.post("/tokens", data={"user": "boss", "role": "operator"}).status_code == 403
    assert browser.post("/queues/default/held").status_code == 403


def test_only_an_operator_sees_into_another_project(site):
    job, outsider = waiting_job(site), site.http(site.token_for("outsider", "other", "admin"))
    assert job.id not in outsider.get("/").text
    for path in ("", "/log", "/log/1", "/result"):
        assert outsider.get(f"/jobs/{job.id}{path}").status_code == 404
    for path in ("/?project=default", "/?all=1"):
        assert outsider.get(path).status_code == 403

    theirs = site.client(site.token_for("outsider", "other")).submit("true")
    assert theirs.id not in site.http().get("/").text
    for path in ("/?project=other", "/?all=1"):
        assert f'href="/jobs/{theirs.id}?project=other"' in site.http().get(path).text


def test_a_token_is_made_shown_once_and_revoked(site):
    admin = site.http(site.token_for("lead", role="admin"))
    refused = admin.post("/tokens", data={"user": "pipeline", "expires_in": "soon"})
    assert refused.status_code == 400
    assert "is not a duration" in refused.text
    assert 'value="pipeline"' in refused.text

    token = re.search(r"rg_[\w-]+", admin.post("/tokens", data={"user": "pipeline", "expires_in": ""}).text)[0]
    assert site.client(token).me().user == "pipeline"
    assert token not in admin.get("/tokens").text
    [made] = [found for found in site.client().tokens() if found.user == "pipeline"]
    admin.post(f"/tokens/{made.id}/revoke")
    assert site.http(token).get("/").status_code == 401
