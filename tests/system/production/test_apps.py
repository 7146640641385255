"""Serve apps where they need clusters of their own: on an attached one, on one that grows, and under strace."""

import re
import shutil
from pathlib import Path

import httpx2
import pytest

from tests.support.isolation import needs_isolation, watch
from tests.support.ray_head import RayHead
from tests.support.waiting import until

pytestmark = [pytest.mark.ray, pytest.mark.slowest]

SERVE = "/api/serve/applications/"
SITE = Path(__file__).parents[2] / "features/apps/site"
_DEPLOY_AND_KNOCK = """
python ask.py $(raygate app deploy serve.yaml)
python knock.py $(ss -Hltn | grep -o "\\*:[0-9][0-9]*")
"""
_OPEN_TO_ALL = """
proxy_location: EveryNode
http_options: {host: 0.0.0.0, port: 8000}
grpc_options: {port: 9000}
applications: [{name: small, import_path: "small:build", args: {word: answered}, public: true}]
"""
_ASK = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"
_KNOCK = """
import grpc, sys
for address in sys.argv[1:]:
    channel = grpc.insecure_channel(address.replace("*", "127.0.0.1"))
    try:
        channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"")
    except grpc.RpcError as error:
        print(error.code().name)
"""


def deploy(client, name, word, **keys):
    app = {"name": name, "route_prefix": "/", "import_path": "small:build", "args": {"word": word}}
    client.deploy_apps({"applications": [app | {"runtime_env": {"working_dir": SITE}} | keys]})


def outcome(client, name):
    [info] = client.wait_for_apps([name], timeout=300)
    return info


@needs_isolation
def test_serve_on_a_local_cluster_contacts_nothing_outside_and_its_proxy_is_on_loopback(tmp_path):
    work = shutil.copytree(SITE, tmp_path / "work")
    for name, content in {"serve.yaml": _OPEN_TO_ALL, "ask.py": _ASK, "knock.py": _KNOCK}.items():
        (work / name).write_text(content)

    seen = watch(_DEPLOY_AND_KNOCK, work)

    assert seen.contacted_outside == []
    assert any("ray::ProxyActor" in line for line in seen.listeners)
    # Ray gives each replica a gRPC port on every interface, with no setting for it. It takes the cluster's token.
    assert [re.search(r'"(ray::ServeRepl|.*?")', line)[1] for line in seen.wide_listeners] == ["ray::ServeRepl"]
    assert seen.stdout.split()[:2] == ["answered", "UNAUTHENTICATED"]


def test_projects_share_an_attached_clusters_serve_with_its_other_users(start_gateway, tmp_path):
    with RayHead(tmp_path) as head:
        proxy = f"http://127.0.0.1:{head.serve_port}"
        archive = Path(shutil.make_archive(tmp_path / "site", "zip", SITE))
        head.http.put("/api/packages/gcs/site.zip", content=archive.read_bytes()).raise_for_status()
        theirs = {"name": "theirs", "import_path": "small:build", "args": {"word": "theirs"}, "route_prefix": "/"}
        their_config = {
            "http_options": {"host": "127.0.0.1", "port": head.serve_port},
            "applications": [theirs | {"runtime_env": {"working_dir": "gcs://site.zip"}}],
        }
        head.http.put(SERVE, json=their_config, timeout=180).raise_for_status()
        gateway = start_gateway({"backends": {"ray": head.backend(serve_url=proxy)}, "projects": {"other": {}}})
        first, second, http = gateway.client(), gateway.client(project="other"), gateway.http()

        def on_the_cluster():
            return set(head.http.get(SERVE).json()["applications"])

        deploy(first, "one", "first")
        deploy(second, "two", "second")
        deploy(second, "theirs", "taken", route_prefix="/taken")
        assert (outcome(first, "one").state, outcome(second, "two").state) == ("running", "running")
        assert "someone else's app of this name" in outcome(second, "theirs").reason
        assert [http.get(f"/apps/{project}/").text for project in ("default", "other")] == ["first", "second"]
        until(lambda: httpx2.get(proxy, trust_env=False, timeout=60).text == "theirs")
        admin = gateway.http(gateway.token_for("admin", role="admin"))
        assert admin.get(f"/v1/jobs/{first.app('one').job}/dashboard/").status_code == 403

        http.delete(SERVE)
        until(lambda: on_the_cluster() == {"theirs", "two"}, on_the_cluster)

        first.set_queue_mode("default", "drained")
        until(lambda: on_the_cluster() == {"theirs"}, on_the_cluster)
        assert http.get("/apps/other/").status_code == 503
        first.set_queue_mode("default", "open")
        until(lambda: http.get("/apps/other/").text == "second", second.apps)


def test_the_cluster_grows_for_a_deploy_once_the_queue_has_room(start_gateway):
    gateway = start_gateway({"backends": {"local": {"type": "local", "cpu": 2}}})
    client, http = gateway.client(), gateway.http()
    whole_cpu = {"deployments": [{"name": "Small", "ray_actor_options": {"num_cpus": 1}}]}
    deploy(client, "one", "first", **whole_cpu)
    assert outcome(client, "one").state == "running"

    client.set_queue_mode("default", "held")
    deploy(client, "two", "second", route_prefix="/two", **whole_cpu)
    until(lambda: "need 2 cpu, and wait for room" in client.app("two").reason, client.apps)
    assert http.get("/apps/default/").text == "first"

    client.set_queue_mode("default", "open")
    assert (outcome(client, "two").state, outcome(client, "one").state) == ("running", "running")
    assert [http.get(f"/apps/default/{route}").text for route in ("", "two")] == ["first", "second"]
    assert [cluster.resources["cpu"] for cluster in client.clusters()] == [2]
