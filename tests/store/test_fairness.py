"""One client cannot hold up the others."""

import contextlib
import socket

from tests.support.stand_in import roomy

_SIZE = 12 * 2**20  # More than the sockets between a server and a client hold.


@contextlib.contextmanager
def stalled_reader(gateway, path):
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.connect(("127.0.0.1", gateway.port))
        link.sendall(f"GET {path} HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer {gateway.token}\r\n\r\n".encode())
        assert link.recv(12) == b"HTTP/1.1 200"
        yield


def test_readers_that_stop_reading_hold_up_neither_the_job_nor_other_readers(start_gateway, stand_in):
    gateway = start_gateway(roomy(), prepare=stand_in.prepare)
    job = gateway.client().submit(f"hold; bytes {_SIZE}")
    with contextlib.ExitStack() as readers:
        # More of each kind than there are threads or connections for reading the database.
        for _ in range(5):
            readers.enter_context(stalled_reader(gateway, f"/v1/jobs/{job.id}/follow"))
        stand_in.release()
        assert sum(map(len, job.logs(follow=True))) == _SIZE
        for _ in range(5):
            readers.enter_context(stalled_reader(gateway, f"/v1/jobs/{job.id}/log"))

        assert job.info().state == gateway.client().submit("true").wait().state == "succeeded"


def test_a_token_past_its_limits_is_refused_and_others_are_not(start_held):
    gateway = start_held({"limits": {"requests_per_second": 2, "body_size": "2Ki"}})
    greedy, modest = (gateway.http(gateway.token_for(user)) for user in ("greedy", "modest"))

    refusal = next(answer for _ in range(1000) if not (answer := greedy.get("/v1/jobs")).is_success)

    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert modest.post("/v1/jobs", json={"command": "x" * 4000}).status_code == 413
    assert modest.post("/v1/jobs", json={"command": "true"}).status_code == 201
