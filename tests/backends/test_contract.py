import pytest

from raygate.backends.attached import AttachedBackend
from raygate.backends.local.backend import LocalBackend
from tests.backends.configs import cluster_spec, configure
from tests.backends.contract import Contract, Site, planned

pytestmark = pytest.mark.ray


def local_site(folder):
    config = configure()
    return Site(lambda: LocalBackend(config.backends["local"], folder), cluster_spec(config))


class TestLocal(Contract):
    @pytest.fixture(scope="class")
    @staticmethod
    def site(tmp_path_factory):
        return local_site(tmp_path_factory.mktemp("local"))


class TestAttached(Contract):
    @pytest.fixture(scope="class")
    @staticmethod
    def site(tmp_path_factory):
        folder = tmp_path_factory.mktemp("attached")
        with planned(local_site(folder)) as existing:
            existing.start()
            (folder / "token").write_text(existing.token)
            settings = {"type": "attached", "url": existing.observe().endpoint.url, "token_file": folder / "token"}
            config = configure(backends={"theirs": settings})
            yield Site(lambda: AttachedBackend(config.backends["theirs"]), cluster_spec(config))
