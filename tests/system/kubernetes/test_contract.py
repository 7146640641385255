import pytest

from raygate.backends.kuberay.backend import KubeRayBackend
from tests.backends.configs import cluster_spec, configure
from tests.backends.contract import Contract, Site
from tests.system.kubernetes.kube import BACKEND, kubectl, profile, unique


class TestKubeRay(Contract):
    @pytest.fixture(scope="class")
    @staticmethod
    def site():
        namespace = unique("contract")
        kubectl("create", "namespace", namespace)
        config = configure(
            backends={"kube": BACKEND}, profiles={"default": profile()}, projects={"default": {"namespace": namespace}}
        )
        yield Site(lambda: KubeRayBackend(config.backends["kube"], "test", lambda: [namespace]), cluster_spec(config))
        kubectl("delete", "namespace", namespace, "--wait=false")
