import itertools
import os
from contextlib import ExitStack

import pytest

from tests.support.gateway import Gateway
from tests.support.ray_head import RayHead
from tests.support.storage import fresh_storage


def pytest_configure():
    # Ray's client obeys these over its own arguments, and a developer's shell may have them.
    for name in [name for name in os.environ if name.startswith("RAY") and not name.startswith("RAYGATE_TEST_")]:
        del os.environ[name]


def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_head" in item.fixturenames:
            item.add_marker("ray")


@pytest.fixture(scope="session")
def ray_head(tmp_path_factory):
    """One stock Ray cluster for all the tests that do not harm it."""
    with RayHead(tmp_path_factory.mktemp("ray")) as head:
        yield head


@pytest.fixture
def start_gateway(tmp_path_factory):
    """Starts a gateway from a configuration. Without `backends` in it, its jobs get local clusters."""
    folder, numbers, started = tmp_path_factory.mktemp("gateways"), itertools.count(), []
    with ExitStack() as stack:

        def start(config=None, *, env=None, **options):
            server, variables = stack.enter_context(fresh_storage())
            gateway = Gateway(
                folder / str(next(numbers)), config, server=server, env=variables | (env or {}), **options
            )
            stack.callback(gateway.close)
            started.append(gateway)
            return gateway.start()

        yield start
        for gateway in started:
            print(gateway.log)
        assert not any("Traceback" in gateway.log for gateway in started)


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

    def start(config=None, **options):
        gateway = start_gateway(config, **options)
        operator = gateway.client()
        for queue in operator.queues():
            operator.set_queue_mode(queue.name, "held")
        return gateway

    return start
