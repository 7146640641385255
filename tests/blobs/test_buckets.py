"""What differs between kinds of bucket. No request leaves loopback."""

import os

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from obstore.store import LocalStore

from raygate.blobs.bucket import BucketBlobs
from raygate.domain.errors import Invalid, Unavailable
from tests.support.storage_servers import free_ports

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def _static_credentials_and_a_closed_port(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    endpoint = f"http://127.0.0.1:{free_ports(1)[0]}"
    for name, value in {
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "hush",
        "AWS_ENDPOINT_URL": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": "account",
        "AZURE_STORAGE_SAS_KEY": "sv=1&sig=hush",
        "AZURE_STORAGE_ENDPOINT": endpoint,
    }.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(("scheme", "kind"), [("s3", "S3Store"), ("gs", "GCSStore"), ("az", "AzureStore")])
def test_the_url_chooses_the_service(scheme, kind):
    store = BucketBlobs(f"{scheme}://bucket/some/prefix")._store
    assert (type(store).__name__, str(store.prefix)) == (kind, "some/prefix")


@pytest.mark.parametrize("url", ["memory:///", "file:///tmp", "https://example.com/bucket", "bucket", "gs://"])
def test_another_url_is_refused(url):
    with pytest.raises(Invalid, match=r"server\.blobs"):
        BucketBlobs(url)


@pytest.mark.parametrize(("url", "variable"), [("s3://bucket", "AWS_ALLOW_HTTP"), ("az://bucket", "AZURE_ALLOW_HTTP")])
async def test_an_endpoint_without_tls_names_the_variable_that_allows_it(url, variable, caplog, monkeypatch):
    with pytest.raises(Unavailable):
        await BucketBlobs(url).get("key")
    monkeypatch.setenv(variable, "true")
    with pytest.raises(Unavailable):
        await BucketBlobs(url).get("key")
    refused, sent = caplog.messages
    assert f"{variable}=true" in refused
    assert sent.endswith("error sending request")
    assert "hush" not in caplog.text


@pytest.mark.parametrize("url", ["s3://key:hush@bucket/a", "s3://key:hu/sh@bucket", "az://bucket/a?sv=1&sig=hush"])
def test_credentials_in_the_url_are_refused_unquoted(url):
    with pytest.raises(Invalid, match="cannot hold credentials") as refused:
        BucketBlobs(url)
    assert "hu" not in str(refused.value)


async def test_credentials_that_the_service_quotes_stay_out_of_the_log(caplog, monkeypatch):
    async def refuse(request):
        return web.Response(status=403, text=f"SignatureDoesNotMatch {request.headers['x-amz-security-token']}")

    async with RawTestServer(refuse, host="127.0.0.1") as service:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://user:hush-1@127.0.0.1:{service.port}")
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        monkeypatch.setenv("AWS_SESSION_TOKEN", "a session's token")
        with pytest.raises(Unavailable):
            await BucketBlobs("s3://bucket").get("key")
    assert "SignatureDoesNotMatch ***" in caplog.text
    assert "hush" not in caplog.text


async def test_a_store_that_reports_missing_keys_still_deletes_the_others(tmp_path):
    blobs = BucketBlobs("az://bucket")
    blobs._store = LocalStore(tmp_path)  # It reports them, as Google's and Azure's do.
    keys = [f"key-{number}" for number in range(100)]
    for key in keys[50:]:
        (tmp_path / key).touch()
    await blobs.delete(keys[:-1])
    assert [key async for key in blobs.keys()] == keys[-1:]  # noqa: SIM118
