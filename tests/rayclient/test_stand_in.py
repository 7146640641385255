import asyncio

from raygate.rayclient.endpoint import Endpoint, token_header
from tests.rayclient.contract import keeps_the_contract
from tests.support.stand_in_backend import StandInBackend


def test_the_stand_in_keeps_the_jobs_contract(stand_in):
    asyncio.run(StandInBackend(stand_in.url, stand_in.control_port).ensure("one", None, "token"))
    asyncio.run(keeps_the_contract(Endpoint(url=f"{stand_in.url}/one", headers=token_header("token"))))
