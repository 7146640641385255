"""Manifests through the command line."""

from pathlib import Path

import pytest
import yaml

from tests.support.terminal import Terminal

REPORT = Path(__file__).with_name("report.yaml").read_text()
GREETER = """
import os
from ray import serve

@serve.deployment
def greet(request):
    return f"a key of {len(os.environ['API_KEY'])}"

app = greet.bind()
"""


def service():
    container = {
        "resources": {"limits": {"cpu": 1, "memory": "1536Mi"}},
        "env": [
            {"name": "API_KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "api"}}},
            {"name": "PYTHONPATH", "value": "/srv/code"},
        ],
        "volumeMounts": [{"name": "code", "mountPath": "/srv/code"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "code", "configMap": {"name": "code"}}]}
    spec = {
        "serveConfigV2": "applications: [{name: greeter, import_path: 'greeter:app'}]",
        "rayClusterConfig": {"headGroupSpec": {"template": {"spec": pod}}},
    }
    code = {"kind": "ConfigMap", "metadata": {"name": "code"}, "data": {"greeter.py": GREETER}}
    return yaml.safe_dump_all([{"apiVersion": "ray.io/v1", "kind": "RayService", "spec": spec}, code])


def test_following_each_refusals_advice_gets_a_manifest_accepted(start_held, tmp_path):
    terminal = Terminal(tmp_path, start_held())
    terminal.write("job.yaml", REPORT.replace("- name: head", "- image: rayproject/ray"))
    assert "`raygate secret set API_KEY`" in terminal.error("run -d -f job.yaml", 125)
    terminal("secret set API_KEY", stdin="sesame")
    assert "give --image ''" in terminal.error("run -d -f job.yaml", 125)
    assert terminal.json("run -d -f job.yaml --image ''")["spec"]["secrets"] == ["API_KEY"]

    terminal.write("service.yaml", service())
    terminal("app deploy service.yaml --detach")
    assert terminal.json("app status greeter")["secrets"] == ["API_KEY"]


@pytest.mark.ray
@pytest.mark.slow
def test_code_in_a_config_map_runs_on_a_local_cluster(start_gateway, tmp_path):
    gateway = start_gateway()
    terminal = Terminal(tmp_path, gateway)
    terminal("secret set API_KEY", stdin="sesame")
    terminal.write("job.yaml", "\ufeff" + REPORT.replace("\n", "\r\n"))
    assert "facts: Été 00ff0a north 6 True True\n" in terminal("run -f job.yaml").stdout
    assert not Path("/opt/report").exists()

    terminal.write("service.yaml", service())
    url = terminal("app deploy service.yaml").stdout.strip()
    assert gateway.http().get(url).text == "a key of 6"
