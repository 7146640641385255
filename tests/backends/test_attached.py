"""An attached cluster behind a reverse proxy, for which a small HTTPS server stands in."""

import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from raygate.backends.attached.backend import AttachedBackend
from raygate.domain.errors import Unavailable
from tests.backends.configs import cluster_spec, configure
from tests.backends.contract import Site, planned


class Proxy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"session_name": "theirs", "ray_version": "2.61.0"}')


def write_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=proxy")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    path.write_bytes(certificate.public_bytes(Encoding.PEM) + private)


@pytest.fixture
def proxy(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.requests, server.ca_file = [], tmp_path / "proxy.pem"
        write_certificate(server.ca_file)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(server.ca_file)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def attached(proxy, **settings):
    url = f"https://127.0.0.1:{proxy.server_port}/ray/"
    config = configure(backends={"theirs": {"type": "attached", "url": url, **settings}})
    return planned(Site(lambda: AttachedBackend(config.backends["theirs"]), cluster_spec(config)))


def test_it_gets_the_headers_the_cookies_and_the_token_as_it_is_now(proxy, tmp_path):
    token_file = tmp_path / "token"
    settings = {"headers": {"X-Team": "red"}, "cookies": {"a": "1", "b": "2"}, "token_file": token_file}
    with attached(proxy, ca_file=proxy.ca_file, **settings) as cluster:
        for token, saved in (("first", b"first"), ("second", b"\xef\xbb\xbfsecond\r\n")):
            token_file.write_bytes(saved)
            assert cluster.session() == "theirs"
            path, headers = proxy.requests.pop()
            assert (path, headers["X-Team"], headers["Cookie"]) == ("/ray/api/version", "red", "a=1; b=2")
            assert headers["X-Ray-Authorization"] == f"Bearer {token}"


def test_its_serve_proxy_gets_none_of_the_dashboards_credentials(proxy):
    serve_url = f"https://127.0.0.1:{proxy.server_port}/serve"
    with attached(proxy, ca_file=proxy.ca_file, serve_url=serve_url, headers={"X-Key": "hush"}) as cluster:
        cluster.session(cluster.observe().serve_endpoint)
    ((path, headers),) = proxy.requests
    assert (path, headers["X-Key"]) == ("/serve/api/version", None)


def test_without_its_ca_nothing_is_sent(proxy):
    with attached(proxy, headers={"X-Key": "hush"}) as cluster:
        assert cluster.session() is None
    assert proxy.requests == []


@pytest.mark.parametrize("setting", ["token_file", "ca_file"])
@pytest.mark.parametrize("content", [None, "hush\nand more"])
def test_a_file_that_cannot_be_used_is_named_and_not_quoted(proxy, tmp_path, setting, content):
    path = tmp_path / "given"
    if content:
        path.write_text(content)
    with attached(proxy, **{setting: path}) as cluster, pytest.raises(Unavailable, match=f"{setting} {path}") as error:
        cluster.observe()
    assert "hush" not in str(error.value)
