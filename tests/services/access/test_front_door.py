"""TLS with a private CA, and a reverse proxy that serves the gateway under a path."""

import asyncio
import re
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress

import pytest
from ray.job_submission import JobSubmissionClient

from raygate import Client
from raygate.sdk.errors import RaygateError
from tests.support.certificates import make_certificates
from tests.support.gateway import log_of
from tests.support.stand_in import roomy


def use_both_clients(url, token, folder, ca_file=None):
    """An upload, a submit and a followed log, through Raygate's client and through Ray's."""
    (code := folder / "code").mkdir()
    (code / "data.txt").write_text("arrived\n")
    with Client(url, token, ca_file=ca_file) as ours:
        assert log_of(ours.submit("cat data.txt", working_dir=code), follow=True) == "arrived\n"
    headers, verify = {"Authorization": f"Bearer {token}"}, str(ca_file) if ca_file else True
    rays = JobSubmissionClient(f"{url}/q/default", headers=headers, verify=verify)
    job_id = rays.submit_job(entrypoint="cat data.txt", runtime_env={"working_dir": str(code)})

    async def tail():
        return "".join([lines async for lines in rays.tail_job_logs(job_id)])

    assert asyncio.run(tail()) == "arrived\n"


def test_tls_with_a_private_ca(start_gateway, stand_in, tmp_path):
    ca_file, certificate, key = make_certificates(tmp_path)
    config = roomy({"server": {"tls": {"certificate": str(certificate), "key": str(key)}}})
    gateway = start_gateway(config, prepare=stand_in.prepare, verify=ssl.create_default_context(cafile=ca_file))
    assert gateway.url.startswith("https://")

    use_both_clients(gateway.url, gateway.token, tmp_path, ca_file)

    with pytest.raises(RaygateError, match=r"(?i)certificate"):
        gateway.client(timeout=1).me()


@pytest.mark.parametrize("key_name", ["absent.pem", "ca.pem"])
def test_a_wrong_tls_key_stops_the_start_and_says_so(start_gateway, tmp_path, key_name):
    _, certificate, _ = make_certificates(tmp_path)
    with pytest.raises(AssertionError, match=r"cannot use server\.tls"):
        start_gateway({"server": {"tls": {"certificate": str(certificate), "key": str(tmp_path / key_name)}}})


@contextmanager
def reverse_proxy(port, prefix, strips):
    """Passes on only what is under the prefix, with the prefix or without."""

    def pump(source, sink, rewrite):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(rewrite(data))
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def rewrite(data):
        def target(line):
            inside = line[2].startswith(prefix.encode())
            path = (line[2].removeprefix(prefix.encode()) or b"/") if strips else line[2]
            return b"%s %s HTTP/1.1" % (line[1], path if inside else b"/outside-the-prefix")

        return re.sub(rb"\A([A-Z]+) (/\S*) HTTP/1\.1", target, data)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                threading.Thread(target=pump, args=(self.request, upstream, rewrite), daemon=True).start()
                pump(upstream, self.request, bytes)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}{prefix}"
        server.shutdown()


@pytest.mark.parametrize("strips", [True, False], ids=["the proxy strips it", "the proxy keeps it"])
def test_a_path_prefix_behind_a_reverse_proxy(start_gateway, stand_in, tmp_path, strips):
    gateway = start_gateway(roomy({"server": {"path_prefix": "/ml/api/gate"}}), prepare=stand_in.prepare)
    with reverse_proxy(gateway.port, "/ml/api/gate", strips) as url:
        use_both_clients(url, gateway.token, tmp_path)
        http = gateway.http(gateway.token_for("reader", role="viewer"))
        assert http.get(f"{url}/v1/openapi.json").json()["servers"] == [{"url": "/ml/api/gate"}]
        assert http.get(f"{url}/v1/jobs/absent").json()["status"] == 404
        assert http.get(f"{url}/v1/tokens").status_code == http.get(f"{url}/tokens").status_code == 403
        links = re.findall(r'(?:href|src|action)="(/[^"]*)"', http.get(f"{url}/").raise_for_status().text)
        assert links
        assert [link for link in links if not link.startswith("/ml/api/gate/")] == []
    assert "Warning" not in gateway.log
