import os
import signal
from contextlib import ExitStack, contextmanager
from multiprocessing import forkserver, resource_tracker
from pathlib import Path

import pytest

from tests.support.gateway import GatewayProcess
from tests.support.ray_head import RayHead
from tests.support.stand_in import StandIn
from tests.support.storage import fresh_storage, replica_of


def pytest_configure():
    # Ray's client obeys these over its own arguments, and a developer's shell may have them.
    for name in [name for name in os.environ if name.startswith("RAY") and not name.startswith("RAYGATE_TEST_")]:
        del os.environ[name]
    # In the background or under nohup these are ignored, which children would inherit. A handler is not passed on.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_head" in item.fixturenames:
            item.add_marker("ray")


@pytest.fixture(scope="session", autouse=True)
def _no_helper_outlives_the_run():
    """Left alone, multiprocessing's two helpers end only after pytest has. It has no public way to stop them."""
    yield
    forkserver._forkserver._stop()
    resource_tracker._resource_tracker._stop()


@pytest.fixture(scope="session", autouse=True)
def _confined_jobs_see_the_tests_files(tmp_path_factory):
    """Of the machine's /tmp, they see only the folders that are open to all."""
    base = tmp_path_factory.getbasetemp()
    if base.is_relative_to("/tmp"):
        Path(*base.parts[:3]).chmod(0o755)


@pytest.fixture(scope="session")
def ray_head(tmp_path_factory):
    """One stock Ray cluster for all the tests that do not harm it."""
    with RayHead(tmp_path_factory.mktemp("ray")) as head:
        yield head


@contextmanager
def _gateways():
    """Starts the gateways that it is handed. At the end it closes them, and fails if any logged a traceback."""
    started = []
    with ExitStack() as stack:

        def start(gateway):
            stack.callback(gateway.close)
            started.append(gateway)
            return gateway.start()

        yield start
        for gateway in started:
            print(gateway.log)
        assert not any("Traceback" in gateway.log for gateway in started)


def _starter(tmp_path_factory):
    with ExitStack() as storages, _gateways() as start:

        def start_new(config=None, *, env=None, storage=None, **options):
            server, variables = storages.enter_context(fresh_storage(storage))
            folder = tmp_path_factory.mktemp("gateway")
            return start(GatewayProcess(folder, config, server=server, env=variables | (env or {}), **options))

        yield start_new


@pytest.fixture
def start_gateway(tmp_path_factory):
    """Starts a gateway from a configuration. Without `backends` in it, its jobs get local clusters."""
    yield from _starter(tmp_path_factory)


@pytest.fixture(scope="module")
def start_for_module(tmp_path_factory):
    """As `start_gateway`, for a gateway that a module's tests share."""
    yield from _starter(tmp_path_factory)


@pytest.fixture
def start_replica(start_gateway):
    """Starts another gateway on the PostgreSQL and S3 of a started one."""
    with _gateways() as start:
        yield lambda first, **options: start(replica_of(first, **options))


@pytest.fixture
def start_attached(start_gateway, ray_head):
    """Starts a gateway whose jobs run on the shared Ray cluster."""
    return lambda config=None, **options: start_gateway(
        {"backends": {"ray": ray_head.backend()}} | (config or {}), **options
    )


@pytest.fixture
def gateway(start_attached):
    return start_attached()


@pytest.fixture
def start_held(start_gateway):
    """Starts a gateway whose queues admit nothing, for tests in which no job needs to run."""
    return lambda config=None, **options: start_gateway(config, **options).hold_queues()


@pytest.fixture
def stand_in():
    """A stand-in for Ray. A gateway uses it when started with `prepare=stand_in.prepare`."""
    with StandIn() as stand_in:
        yield stand_in
