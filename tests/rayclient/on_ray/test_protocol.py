import asyncio

from raygate.rayclient.endpoint import Endpoint, token_header
from tests.rayclient.contract import keeps_the_contract


def test_ray_keeps_the_jobs_contract(two_nodes):
    asyncio.run(keeps_the_contract(Endpoint(url=two_nodes.url, headers=token_header(two_nodes.token))))
