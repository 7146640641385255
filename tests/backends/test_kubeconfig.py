"""Which kubeconfig a back end uses when it names none."""

import json
import os

import pytest

from raygate.backends.kubernetes.access import KubernetesAccess
from raygate.backends.kubernetes.credentials import log_in
from raygate.domain.errors import Unavailable


@pytest.fixture(autouse=True)
def outside_a_pod(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)


def write(file, name):
    file.parent.mkdir()
    (file.parent / f"{name}-token").write_text(name)
    config = {
        "clusters": [{"name": name, "cluster": {"server": f"https://{name}.invalid"}}],
        "users": [{"name": name, "user": {"tokenFile": f"{name}-token"}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    }
    file.write_text(json.dumps(config))
    return str(file)


def server(**access):
    login = log_in(KubernetesAccess(**access))
    assert login.own_namespace is None
    return login.server


def test_it_is_the_one_that_kubectl_would_use(tmp_path, monkeypatch):
    with pytest.raises(Unavailable, match="no default kubeconfig, so give the back end a `kubeconfig`"):
        server()
    home = write(tmp_path / ".kube/config", "home")
    assert server() == "https://home.invalid"

    listed = [str(tmp_path / "missing"), write(tmp_path / "a/config", "a"), write(tmp_path / "b/config", "b")]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(listed))
    assert (server(), server(context="b")) == ("https://a.invalid", "https://b.invalid")
    assert server(kubeconfig=home) == "https://home.invalid"
