"""Secrets, project defaults and the key that guards them."""

import hashlib
import json
import re
from types import SimpleNamespace

import pytest

from raygate.sdk.errors import Invalid, NotFound, TooLarge
from tests.support.gateway import log_of, reaches
from tests.support.stand_in import roomy
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SECRETS = {
    "PLAIN": "plain-7f3a9c",
    "AWKWARD": "pa$HOME${PATH}${UNSET}$$ 'q' \"é\" \\n %s",
    "PEM": "-----BEGIN KEY-----\nfirst-line-5d1e\nsecond-line-b2c8\n-----END KEY-----\n",
    "FOR_ALL": "for-every-job-41aa",
}
VARIABLE = "variable-90bd"
TELLTALES = ["plain-7f3a9c", "pa$HOME", "first-line-5d1e", "second-line-b2c8", "for-every-job-41aa"]
READER = """
import hashlib, json, os, sys, time, ray
names = ["PLAIN", "AWKWARD", "PEM", "FOR_ALL", "NOT_ASKED_FOR", "INDEX", "REGION"]
def digests():
    print(os.environ["PEM"], os.environ["PLAIN"])
    return {name: hashlib.sha256(os.environ[name].encode()).hexdigest() for name in names if name in os.environ}
print("driver", json.dumps(digests()))
print("task", json.dumps(ray.get(ray.remote(num_cpus=0)(digests).remote())))
for piece in ("in two parts: ", os.environ["PLAIN"][:5], os.environ["PLAIN"][5:], "\\n"):
    print(piece, end="")
    time.sleep(0.2)
print(repr(os.environ["AWKWARD"]), json.dumps(os.environ["AWKWARD"]))
sys.exit(os.environ["AWKWARD"] + os.environ["FOR_ALL"])
"""


@pytest.fixture(scope="module")
def ran(start_for_module, ray_head, tmp_path_factory):
    defaults = {"env": {"INDEX": "the project's", "REGION": "the project's"}, "secrets": ["FOR_ALL"]}
    config = {"backends": {"ray": ray_head.backend()}, "projects": {"default": defaults}}
    gateway = start_for_module(config, storage="local")
    client = gateway.client()
    for name, value in (SECRETS | {"NOT_ASKED_FOR": "not asked for"}).items():
        client.set_secret(name, value)
    (script := tmp_path_factory.mktemp("code") / "reader.py").write_text(READER)
    variables = {"REGION": "the job's", "PLAIN": "overruled", "OWN": VARIABLE}
    job = client.submit(["python", script], secrets=["PLAIN", "AWKWARD", "PEM"], env=variables)
    return SimpleNamespace(gateway=gateway, job=job, streamed=log_of(job, follow=True))


@pytest.mark.parametrize("reader", ["driver", "task"])
def test_a_job_reads_its_secrets_exactly_and_its_projects_defaults(ran, reader):
    expected = SECRETS | {"INDEX": "the project's", "REGION": "the job's"}
    digests = json.loads(re.search(rf"^{reader} (.*)$", ran.streamed, re.MULTILINE)[1])
    assert digests == {name: hashlib.sha256(value.encode()).hexdigest() for name, value in expected.items()}


def test_a_secret_is_masked_in_the_log_however_it_is_printed(ran):
    assert ran.streamed == log_of(ran.job)
    assert "in two parts: ***\n" in ran.streamed
    assert ran.streamed.endswith("******\n")
    assert [word for word in TELLTALES if word in ran.streamed] == []


def test_a_secret_is_in_no_reply_or_page(ran):
    http, job = ran.gateway.http(), ran.job.id
    paths = [f"/v1/jobs/{job}{part}" for part in ("", "/attempts", "/events", "/log", "/follow")]
    paths += [f"/api/jobs/{job}", f"/api/jobs/{job}/logs", "/api/jobs/", "/", f"/jobs/{job}", f"/jobs/{job}/log"]
    for path in [*paths, "/v1/jobs", "/v1/secrets", "/v1/audit", "/v1/clusters", "/metrics"]:
        text = http.get(path).raise_for_status().text
        assert [word for word in TELLTALES if word in text] == [], path


def test_no_secret_or_variable_is_in_any_file_of_the_gateways(ran):
    files = [path for path in ran.gateway.folder.rglob("*") if path.is_file()]
    assert {"raygate.db", "server.log"} < {path.name for path in files}
    for path in files:
        assert [word for word in [*TELLTALES, VARIABLE] if word.encode() in path.read_bytes()] == [], path


@pytest.fixture
def start(start_gateway, stand_in):
    return lambda config=None: start_gateway(roomy(config), prepare=stand_in.prepare)


def test_a_secret_that_is_changed_mid_run_stays_masked_across_a_restart(start, stand_in):
    gateway = start()
    client = gateway.client()
    client.set_secret("KEY", "the old value")
    job = client.submit("hold; printenv KEY", secrets=["KEY"])
    reaches(job, "running")
    client.set_secret("KEY", "the new value")
    gateway.kill()
    stand_in.release()
    gateway.start()
    assert log_of(job, follow=True) == "***\n"


def test_a_job_whose_secret_went_while_it_waited_fails_and_says_so(start):
    client = start().hold_queues().client()
    client.set_secret("KEY", "a value")
    job = client.submit("true", secrets=["KEY"])
    client.delete_secret("KEY")
    client.set_queue_mode("default", "open")
    assert job.wait().cause == "setup"
    assert "unknown secret 'KEY'" in job.info().reason


def test_mistakes_with_secrets(start_held):
    gateway = start_held({"projects": {"other": {}}})
    client = gateway.client()
    client.set_secret("HF_TOKEN", "a value")
    with pytest.raises(Invalid, match="unknown secret 'HF_TOKN'; did you mean 'HF_TOKEN'"):
        client.submit("true", secrets=["HF_TOKN"])
    with pytest.raises(Invalid, match="unknown secret 'HF_TOKEN'; none is defined"):
        gateway.client(project="other").submit("true", secrets=["HF_TOKEN"])
    with pytest.raises(NotFound, match="did you mean 'HF_TOKEN'"):
        client.delete_secret("hf_token")
    for name, value, words in [("A-B", "v", "letters, digits and _"), ("A", " \n", "empty"), ("A", "a\0", "NUL")]:
        with pytest.raises(Invalid, match=words):
            client.set_secret(name, value)
    with pytest.raises(TooLarge, match="32Ki"):
        client.set_secret("A", "x" * 40_000)
    assert [secret.name for secret in client.secrets()] == ["HF_TOKEN"]


def test_the_key_is_rotated_while_jobs_run_and_wait(start, stand_in):
    gateway = start({"queues": {"default": {"quota": {"default": {"cpu": 1}}}}})
    client, key_file = gateway.client(), gateway.data_dir / "secret-key"
    client.set_secret("KEY", "a secret value")
    running, waiting = (
        client.submit("hold; printenv KEY; printenv OWN", secrets=["KEY"], env={"OWN": "own"}) for _ in range(2)
    )
    reaches(running, "running")
    old, new = key_file.read_text(), "n" * 43 + "\r\n"

    key_file.write_text(new)
    until(lambda: "lacks the key" in gateway.log, "a refusal to drop the key in use")
    key_file.write_text(new + old)
    until(lambda: gateway.log.count("every stored value is encrypted") == 2, lambda: gateway.log)
    key_file.write_text(new)
    gateway.reconfigure(gateway.config | {"priority_classes": {"seen": 1}})
    stand_in.release()

    assert log_of(running, follow=True) == log_of(waiting, follow=True) == "***\nown\n"
    gateway.stop()
    gateway.start()
    assert log_of(running.rerun(), follow=True) == "***\nown\n"


@pytest.mark.parametrize(
    ("content", "words"), [(None, "cannot read the key file"), ("o" * 43, "lacks the key"), ("short", "at least 32")]
)
def test_a_gateway_does_not_start_without_its_key(start_gateway, content, words):
    gateway = start_gateway()
    gateway.stop()
    (key_file := gateway.data_dir / "secret-key").unlink()
    if content:
        key_file.write_text(content)
    with pytest.raises(AssertionError, match=words):
        gateway.start()
