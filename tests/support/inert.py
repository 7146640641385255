"""A gateway for made-up requests. Its jobs' queue is held, so no command of theirs runs and no URL is fetched."""

import contextlib

from tests.support.stand_in import roomy

# No project uses `spare`, so its mode may be changed.
_CONFIG = roomy(
    {
        "queues": {name: {"quota": {"default": {"cpu": 100}}} for name in ("default", "spare")},
        "projects": {"default": {"queues": ["default"]}, "guest": {"queues": ["default"]}},
    }
)
EXISTING = {"job_id": "spare", "name": "spare", "project": "guest"}
"""By path parameter: a job that has ended, and a program, a file, a secret and a queue."""


@contextlib.contextmanager
def inert(start_gateway, stand_in, **options):
    gateway = start_gateway(_CONFIG, prepare=stand_in.prepare, **options).hold_queues()
    client = gateway.client()
    client.submit("true", id="spare").stop()
    client.push_program("spare", "true")
    client.set_secret("spare", "not a real secret")
    gateway.http().put("/v1/files/spare", content=b"spare").raise_for_status()
    yield gateway
    assert stand_in.ledger() == []
