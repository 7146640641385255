import asyncio

import pytest

from raygate.rayclient.client import RayClient
from raygate.rayclient.endpoint import Endpoint, token_header
from tests.rayclient.contract import ended, keeps_the_contract, submit


@pytest.fixture
def endpoint(two_nodes):
    return Endpoint(url=two_nodes.url, headers=token_header(two_nodes.token))


def test_ray_keeps_the_jobs_contract(endpoint):
    asyncio.run(keeps_the_contract(endpoint))


def test_an_empty_log_file_is_read_as_empty(endpoint):
    async def read():
        async with RayClient(endpoint) as ray:
            record, _ = await ended(ray, await submit(ray, 'touch "$(dirname "$(readlink /proc/$$/fd/1)")/empty.log"'))
            return [chunk async for chunk in ray.stream_log_file(record["driver_node_id"], "empty.log")]

    assert asyncio.run(read()) == []
