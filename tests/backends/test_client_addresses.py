"""An attached cluster that is named by its Ray Client address."""

import asyncio
import os
import threading
from http.server import HTTPServer

import pytest

from raygate.backends.attached.backend import AttachedBackend
from raygate.domain.errors import Invalid, Unavailable
from tests.backends.configs import cluster_spec, configure
from tests.backends.test_attached import Proxy

HOST = f"127.82.{os.getpid() // 250 % 250}.{os.getpid() % 250 + 1}"  # A loopback address whose port 8265 is free.


def check(url):
    config = configure(backends={"theirs": {"type": "attached", "url": url}})
    asyncio.run(AttachedBackend(config.backends["theirs"]).check(cluster_spec(config)))


def test_its_dashboard_is_looked_for_on_the_usual_port():
    with HTTPServer((HOST, 8265), Proxy) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        check(f"ray://{HOST}:10001")
        server.shutdown()
    assert [path for path, _ in server.requests] == ["/api/version"]
    with pytest.raises(Unavailable, match=f"dashboard at http://{HOST}:8265. If it is elsewhere, give that"):
        check(f"ray://{HOST}")


@pytest.mark.parametrize("url", ["ray://head:10002", "auto", "head:6379", "ray://"])
def test_any_other_address_is_refused_with_what_to_give(url):
    with pytest.raises(Invalid, match="give the address of the cluster's dashboard"):
        configure(backends={"theirs": {"type": "attached", "url": url}})
