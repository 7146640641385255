import httpx2
import pytest

from tests.support.stand_in import StandIn, roomy
from tests.support.waiting import PATIENCE

CONFIG = {
    "queues": {
        "default": {"cohort": "lab", "quota": {"default": {"cpu": 100}}},
        "small": {"cohort": "lab", "quota": {"default": {"cpu": {"nominal": 2, "borrowing_limit": 1}}}},
        "closed": {"quota": {"default": {"cpu": 1}}},
    },
    "projects": {
        "default": {"queues": ["default", "small", "closed"]},
        "other": {"queues": ["default", "small"]},
        "serving": {"queues": ["closed"]},
    },
    "limits": {"log_size": "1Mi"},
}


@pytest.fixture(scope="module")
def site(start_for_module):
    """A gateway on the stand-in for Ray, whose queue `closed` admits nothing."""
    with StandIn() as stand_in:
        gateway = start_for_module(roomy(CONFIG), prepare=stand_in.prepare)
        gateway.client().set_queue_mode("closed", "held")
        yield gateway


@pytest.fixture
def stranger(site):
    """Keeps cookies and names its origin as a browser does, and has not signed in."""
    with httpx2.Client(base_url=site.url, headers={"Origin": site.url}, timeout=PATIENCE, trust_env=False) as client:
        yield client
