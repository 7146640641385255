"""The manual's examples for a locked-down namespace, most of them on one cluster."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from raygate.backends.kuberay.manifests import merge
from tests.support.gateway import log_of
from tests.support.waiting import PATIENCE
from tests.system.kubernetes.kube import bystander, contents, create, items, kubectl, profile, unique
from tests.system.kubernetes.prepared import becomes_empty, configuration, prepared, says

NAME = unique("locked")
MONITORING = f"{NAME}-monitoring"
UID = 54321
MANUAL = (Path(__file__).parents[3] / "docs/kubernetes.md").read_text()
LOGIN = base64.b64encode(b"robot:hush").decode()
ON_THE_WORKER = """
import os, ray, socket, ssl

tls = ssl.create_default_context(cafile=os.environ["RAY_TLS_CA_CERT"])
tls.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
tls.set_alpn_protocols(["h2"])
peer = tls.wrap_socket(socket.create_connection(("127.0.0.1", 6379)), server_hostname="localhost").getpeercert()
print("issuer:", peer["issuer"][0][0][1], "under", tls.get_ca_certs()[0]["subject"][0][0][1])
print("uid:", ray.get(ray.remote(resources={"extra": 1})(lambda: os.getuid()).remote()))
"""
SCRAPE = """
import sys, urllib.request
try:
    print(urllib.request.urlopen(f"http://{sys.argv[1]}:8080/metrics", timeout=5).read().decode())
except OSError as error:
    print(error)
"""


def example(key):
    """The manual's first YAML block that has this key."""
    return yaml.safe_load(next(block for block in re.findall(r"```yaml\n(.*?)```", MANUAL, re.S) if f"{key}:" in block))


class Registry(BaseHTTPRequestHandler):
    """It has no images, and tells that only to those who log in."""

    def do_HEAD(self):
        self.send_response(404 if self.headers["Authorization"] == f"Basic {LOGIN}" else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="registry"')
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD  # noqa: N815


@pytest.fixture(scope="module")
def registry():
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"localhost:{server.server_port}"
        server.shutdown()


def add_issuer():
    """An organisation's CA, as a ClusterIssuer of the manual's name."""
    version, root = "cert-manager.io/v1", {"kind": "ClusterIssuer", "name": NAME}
    create(version, "ClusterIssuer", NAME, spec={"selfSigned": {}})
    spec = {"isCA": True, "commonName": "Our root", "secretName": NAME, "issuerRef": root}
    create(version, "Certificate", NAME, "kube-system", spec=spec)
    kubectl("wait", "--for=condition=Ready", f"certificate/{NAME}", "-n", "kube-system", "--timeout=120s")
    create(version, "ClusterIssuer", "ray", spec={"ca": {"secretName": NAME}})


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, registry):
    manual = example("tls_issuer")["profiles"]["default"]["kubernetes"] | {"metrics_namespace": MONITORING}
    security = {"pod_template": {"spec": {"securityContext": {"runAsUser": UID, "fsGroup": UID}}}}
    worker = {"cpu": "100m", "memory": "1Gi", "resources": {"extra": 1}}
    private = f"{registry}/team/ray:1"
    profiles = {
        "default": merge(profile(workers=[worker]), {"kubernetes": merge(manual, security)}),
        "stranger": profile(image=private),
        "member": profile(image=private, kubernetes={"image_pull_secrets": manual["image_pull_secrets"]}),
        "root": profile(image="localhost/pause:local"),
        "unrestricted": profile(kubernetes={"restricted": False}),
    }
    config = configuration(NAME, profiles=profiles)
    project = example("PIP_INDEX_URL")["projects"]["research"]
    config["projects"]["default"] |= project | {"storage": "pvc://storage"}
    with prepared(tmp_path_factory.mktemp("gateway"), config) as gateway:
        try:
            add_issuer()
            kubectl("create", "namespace", MONITORING)
            login = {".dockerconfigjson": json.dumps({"auths": {registry: {"auth": LOGIN}}})}
            create("v1", "Secret", "registry", NAME, type="kubernetes.io/dockerconfigjson", stringData=login)
            for claim in ("datasets", "storage"):
                spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
                create("v1", "PersistentVolumeClaim", claim, NAME, spec=spec)
            client = gateway.start().client()
            for name in project["secrets"]:
                client.set_secret(name, f"the value of {name}")
            yield gateway
            assert "Traceback" not in gateway.log
        finally:
            kubectl(
                "delete",
                "secret/registry",
                "pvc/datasets",
                "pvc/storage",
                "-n",
                NAME,
                "--wait=false",
                "--ignore-not-found",
            )
            kubectl("delete", f"namespace/{MONITORING}", "clusterissuer/ray", f"clusterissuer/{NAME}", "--wait=false")


def output(gateway, command, **options):
    job = gateway.client().submit(command, **options)
    info = job.wait(PATIENCE)
    assert info.state == "succeeded", f"{info.reason}\n{log_of(job)}"
    return log_of(job)


def test_ray_runs_under_any_uid_with_certificates_from_cert_manager(gateway, tmp_path):
    (tmp_path / "main.py").write_text(ON_THE_WORKER)
    lines = output(gateway, "python main.py", working_dir=tmp_path).splitlines()
    (cluster,) = gateway.client().clusters()
    assert {f"issuer: Ray cluster {cluster.name} under Our root", f"uid: {UID}"} <= set(lines)


def test_a_job_has_the_profiles_volume_and_its_larger_shared_memory(gateway):
    assert output(gateway, "df -Pk /dev/shm").splitlines()[1].split()[1] == str(2**20 * 2)
    assert re.search(r" /data \w+ ro,", output(gateway, "cat /proc/mounts"))


def test_a_job_has_the_projects_index_and_its_keys_to_s3(gateway):
    assert "https://pypi.example.com/simple" in output(gateway, "python -m pip config list")
    assert output(gateway, 'echo "$AWS_ENDPOINT_URL ${#AWS_SECRET_ACCESS_KEY}"') == "https://s3.example.com 34\n"


def test_a_jobs_storage_on_a_claim_lasts_from_one_attempt_to_the_next(gateway):
    count = "echo $RAYGATE_ATTEMPT >>$RAYGATE_STORAGE/seen; cat $RAYGATE_STORAGE/seen; test $RAYGATE_ATTEMPT = 2"
    assert output(gateway, count, retries=1).endswith("1\n2\n")


def test_only_the_monitoring_namespace_can_scrape_each_pod(gateway):
    addresses = [pod["status"]["podIP"] for pod in items("pods", NAME)]
    assert len(addresses) == 2
    with bystander(MONITORING) as python:
        assert all("# TYPE " in python(SCRAPE, address) for address in addresses)
    with bystander(NAME) as python:
        assert "timed out" in python(SCRAPE, addresses[0])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("stranger", "401 Unauthorized"),
        ("member", "team/ray:1: not found"),
        ("root", "use an image with a numeric USER"),
        ("unrestricted", "set its kubernetes.restricted"),
    ],
)
def test_a_pod_that_cannot_start_says_why(gateway, name, words):
    job = gateway.client().submit("true", profile=name)
    says(job, words)
    job.stop()


def test_the_certificate_and_its_secret_go_with_the_cluster(gateway):
    """The last, as it takes the cluster that the others share."""
    assert [name for name in contents(NAME) if name.startswith("certificate.")]
    (cluster,) = (cluster for cluster in gateway.client().clusters() if cluster.profile == "default")
    gateway.client().delete_cluster(cluster.name)
    kubectl("delete", "secret/registry", "-n", NAME)
    becomes_empty(NAME)
