import pytest

from raygate.backends.attached.backend import AttachedBackend
from raygate.backends.base import BackendContext
from raygate.backends.local.backend import LocalBackend
from tests.backends.configs import cluster_spec, configure
from tests.backends.contract import Contract, Site
from tests.support.stand_in import StandIn
from tests.support.stand_in_backend import StandInBackend


@pytest.mark.ray
@pytest.mark.slow
class TestLocal(Contract):
    @pytest.fixture(scope="class")
    @staticmethod
    def site(tmp_path_factory):
        config, folder = configure(), tmp_path_factory.mktemp("local")
        return Site(
            lambda: LocalBackend(config.backends["local"], BackendContext(lambda: config, "", folder)),
            cluster_spec(config),
        )


class TestAttached(Contract):
    @pytest.fixture(scope="class")
    @staticmethod
    def site(ray_head):
        config = configure(backends={"theirs": ray_head.backend()})
        return Site(lambda: AttachedBackend(config.backends["theirs"]), cluster_spec(config))


class TestStandInBackend(Contract):
    @pytest.fixture(scope="class")
    @staticmethod
    def site():
        with StandIn() as stand_in:
            stand_in.tune(start_seconds=0.1, delete_seconds=0.1)
            yield Site(lambda: StandInBackend(stand_in.url, stand_in.control_port), cluster_spec(configure()))
