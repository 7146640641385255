"""Headers, cookies, default metadata and verify, and a token in Ray's cookie."""

import json

import httpx2
import pytest

from raygate import Client
from raygate.sdk.errors import Invalid, Unreachable
from tests.support.certificates import make_certificates
from tests.support.terminal import Terminal


@pytest.fixture(scope="module")
def held(start_for_module):
    return start_for_module().hold_queues()


def test_default_metadata_goes_under_a_jobs_own(held):
    client = held.client(metadata={"team": "red", "ticket": "0"})
    assert client.submit("true", metadata={"ticket": "7"}).info().spec["metadata"] == {"team": "red", "ticket": "7"}
    client.push_program("noted", "true", metadata={"program": "yes"})
    assert client.run_program("noted").info().spec["metadata"] == {"program": "yes", "team": "red", "ticket": "0"}


def test_the_token_leaves_authorization_to_a_proxy(held):
    assert held.client(headers={"authorization": "Bearer for-the-proxy"}).me().role == "operator"


@pytest.mark.parametrize(
    "settings",
    [
        {"headers": {"X-Key": "hush\r\nX-More: 1"}},
        {"headers": {"X-Key: hush": ""}},
        {"headers": {"Content-Length": "1"}},
        {"headers": ["hush"]},
        {"cookies": {"a": "hush; b=2"}},
        {"cookies": {"a": "hüsh hush"}},
    ],
)
def test_what_http_cannot_carry_is_refused_and_not_quoted(settings):
    with pytest.raises(Invalid) as refusal:
        Client("http://127.0.0.1:9", "token", **settings)
    assert "hush" not in str(refusal.value)


def test_verify_and_the_saved_login(start_gateway, tmp_path):
    ca_file, certificate, key = make_certificates(tmp_path)
    gateway = start_gateway({"server": {"tls": {"certificate": str(certificate), "key": str(key)}}})
    with pytest.raises(Unreachable, match="private CA"):
        gateway.client().me()
    assert gateway.client(verify=False).me() == gateway.client(verify=ca_file).me()
    gateway.client(verify=False).set_queue_mode("default", "held")

    terminal = Terminal(tmp_path)
    login = terminal(f"login {gateway.url} --no-verify --metadata team=red --cookie a=1", stdin=gateway.token)
    assert "not verified" in login.stderr
    assert json.loads(terminal("run -d --json --no-working-dir true").stdout)["spec"]["metadata"] == {"team": "red"}
    assert '"Cookie": "a=1"' in terminal.json("env")["RAY_JOB_HEADERS"]
    assert "private CA" in terminal.error(f"login {gateway.url} --verify", stdin=gateway.token)


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/api/jobs/", {}, 200),
        ("/q/default/api/version", {}, 200),
        ("/api/jobs/", {"User-Agent": "Mozilla/5.0", "Sec-Fetch-Site": "none"}, 200),
        ("/api/jobs/", {"Authorization": "Bearer wrong"}, 401),
        ("/api/jobs/", {"Origin": "https://other.example.com"}, 401),
        ("/api/jobs/", {"Origin": "null"}, 401),
        ("/api/jobs/", {"Referer": "https://other.example.com/"}, 401),
        ("/api/jobs/", {"Sec-Fetch-Site": "same-origin"}, 401),
        ("/api/jobs/", {"Sec-Fetch-Site": "cross-site"}, 401),
        ("/api/jobs/", {"User-Agent": "Mozilla/5.0"}, 401),
        ("/v1/me", {}, 401),
        ("/apps/default/", {}, 401),
    ],
)
def test_rays_cookie_counts_on_rays_routes_and_never_for_a_page(held, path, headers, status):
    headers = headers | {"Cookie": f"other=1; ray-authentication-token={held.token}"}
    assert httpx2.get(held.url + path, headers=headers, trust_env=False).status_code == status
