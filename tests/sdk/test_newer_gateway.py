"""Values and fields that this version does not know pass through the SDK and the CLI."""

import json
import pickle
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from raygate import Client, RaygateError
from raygate.domain.states import JobState
from raygate.domain.views import Event
from raygate.sdk.errors import JobFailed
from raygate.sdk.http.decoding import decode
from tests.support.stand_in import roomy
from tests.support.terminal import Terminal


@pytest.fixture
def newer(start_gateway, stand_in):
    """A real gateway with one failed job, behind a proxy that gives its answers new values and a new field."""
    gateway = start_gateway(roomy(), prepare=stand_in.prepare)
    gateway.client().submit("exit 3", id="odd").wait()
    http = gateway.http()

    class Rewriter(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = http.get(self.path)
            body = re.sub(rb'"(state|cause|mode|role)": ?"\w+"', rb'"\1":"new_\1","added":{"n":1}', answer.content)
            self.send_response(answer.status_code)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Rewriter) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.url, server.token = f"http://127.0.0.1:{server.server_port}", gateway.token
        yield server
        server.shutdown()


def test_the_sdk_and_the_cli_pass_them_through(newer, tmp_path):
    with Client(newer.url, newer.token) as client:
        info = client.job("odd").wait()
        with pytest.raises(JobFailed, match="odd new_state"):
            client.job("odd").result()
    assert (info.state, info.state.value, info.cause, info.added) == ("new_state", "new_state", "new_cause", {"n": 1})
    assert pickle.loads(pickle.dumps(info)) == info

    cli = Terminal(tmp_path, newer)
    for line, value in {
        "ls": "new_state",
        "status odd --events": "new_cause",
        "queue ls": "new_mode",
        "cluster ls": "new_state",
        "token ls": "new_role",
    }.items():
        assert value in cli(line).stdout
        assert f'"{value}"' in (printed := json.dumps(cli.json(line)))
        assert '"added": {"n": 1}' in printed
    assert "job odd new_state" in cli("wait odd", code=3).stderr


def test_a_known_value_is_still_its_member_and_a_malformed_one_is_an_error():
    event = {"at": "2026-01-01T00:00:00Z", "state": "queued", "attempt": 1, "message": "", "__class__": "ignored"}
    event |= {"type": "submitted", "project": "lab", "kind": "job", "name": "a"}
    event |= dict.fromkeys(["cursor", "job", "user", "cause"])
    assert decode(Event, event).state is JobState.QUEUED
    with pytest.raises(RaygateError, match="not what this version of Raygate expects"):
        decode(Event, event | {"state": 7})
