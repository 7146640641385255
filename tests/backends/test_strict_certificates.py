"""A private CA that the user names is trusted on every Python, though 3.13 checks certificates more strictly."""

import asyncio
import ssl

import httpx2
import pytest

import raygate_job
from raygate.backends.attached.backend import AttachedBackend
from raygate.backends.attached.config import AttachedConfig
from raygate.sdk.errors import Unreachable
from tests.support.certificates import make_certificates


@pytest.fixture(autouse=True)
def _as_in_python_3_13(monkeypatch):
    create = ssl.create_default_context

    def create_strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


def test_a_ca_without_key_usage_is_trusted_and_another_ca_is_not(start_gateway, tmp_path, monkeypatch):
    ca_file, certificate, key = make_certificates(tmp_path, key_usage=False)
    gateway = start_gateway({"server": {"tls": {"certificate": str(certificate), "key": str(key)}}})

    def probe(context):
        return httpx2.get(f"{gateway.url}/healthz", verify=context, trust_env=False).status_code

    with pytest.raises(httpx2.ConnectError, match="key usage"):
        probe(ssl.create_default_context(cafile=ca_file))

    assert gateway.client(ca_file=ca_file).me().user == "admin"

    attached = AttachedBackend(AttachedConfig(type="attached", url=gateway.url, ca_file=ca_file))
    assert probe(asyncio.run(attached.observe("theirs", None, "")).endpoint.trust) == 200

    monkeypatch.setenv("RAYGATE_JOB_URL", gateway.url)
    monkeypatch.setenv("RAYGATE_JOB_TOKEN", "of no attempt")
    monkeypatch.setenv("RAYGATE_JOB_CERTIFICATE", certificate.read_text() + ca_file.read_text())
    with pytest.raises(raygate_job.JobError, match="needs the token of a running attempt"):
        raygate_job.arguments()

    (other := tmp_path / "other").mkdir()
    with pytest.raises(Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
        gateway.client(ca_file=make_certificates(other)[0]).me()
