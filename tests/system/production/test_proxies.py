"""Clients and a gateway, with nginx between them."""

import base64
import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

from raygate import Client
from raygate.backends.local.ports import free_ports
from raygate.sdk.errors import Forbidden, Unauthenticated
from tests.support.certificates import make_certificates
from tests.support.terminal import Terminal
from tests.support.waiting import until

PAGE = Path(__file__).parents[3] / "docs/proxies.md"
GUARD = """
server {
    listen 127.0.0.1:8265;
    if ($http_authorization != "Basic CREDENTIALS") { return 401; }
    if ($cookie_session != "abc") { return 403; }
    location / {
        proxy_pass GATEWAY;
        proxy_http_version 1.1;
        proxy_set_header Upgrade $http_upgrade;
        proxy_set_header Connection $http_connection;
    }
}
"""


@contextmanager
def nginx(folder, server):
    """Runs that server block on a free port, and gives its address."""
    (port,) = free_ports(1)
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    http = f"http {{ access_log off; {temporary} {server.replace(':8265', f':{port}')} }}"
    (folder / "nginx.conf").write_text(f"daemon off; master_process off; pid pid; events {{}} {http}")

    def listens():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            until(listens, "nginx to listen")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def test_a_login_takes_every_client_past_a_proxy_with_credentials_of_its_own(gateway, tmp_path):
    credentials = base64.b64encode(b"ada:sesame").decode()
    with nginx(tmp_path, GUARD.replace("CREDENTIALS", credentials).replace("GATEWAY", gateway.url)) as url:
        with Client(url, gateway.token) as client, pytest.raises(Unauthenticated, match="raygate login --header"):
            client.me()
        headers = {"Authorization": f"Basic {credentials}"}
        with Client(url, gateway.token, headers=headers) as client, pytest.raises(Forbidden, match="`--cookie`"):
            client.me()

        terminal = Terminal(tmp_path)
        terminal(f"login {url} --header 'Authorization: Basic {credentials}' --cookie session=abc", stdin=gateway.token)
        assert terminal("run echo through").stdout == "through\n"
        plug_in = "from ray.job_submission import JobSubmissionClient as C; print(len(C('raygate://.').list_jobs()))"
        done = terminal.shell(f'python -c "{plug_in}"; eval "$(raygate env)"; ray job submit -- echo hello')
        assert done.stdout.startswith("1\n") and "\nhello\n" in done.stdout, done.stdout + done.stderr


def test_the_manuals_proxy_serves_a_client_that_sends_no_token(start_attached, tmp_path):
    ca_file, certificate, key = make_certificates(tmp_path)
    gateway = start_attached({"server": {"tls": {"certificate": str(certificate), "key": str(key)}}})
    recipe = re.search(r"```nginx\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    for theirs, ours in {
        # nginx matches only names, and the certificate has no other than its subject's.
        "https://raygate.example.com;": f"{gateway.url}; proxy_ssl_name gateway;",
        "/etc/ssl/certs/ca-certificates.crt": str(ca_file),
        "TOKEN": gateway.token,
    }.items():
        assert theirs in recipe
        recipe = recipe.replace(theirs, ours)
    with nginx(tmp_path, recipe) as url:
        done = Terminal(tmp_path).shell(f"RAY_AUTH_MODE=disabled ray job submit --address {url} -- echo hello")
        assert "\nhello\n" in done.stdout, done.stdout + done.stderr
        for headers in ({"Origin": "https://other.example.com"}, {"User-Agent": "Mozilla/5.0"}):
            assert httpx2.get(f"{url}/api/jobs/", headers=headers, trust_env=False).status_code == 403
        assert httpx2.get(f"{url}/v1/me", trust_env=False).status_code == 404
