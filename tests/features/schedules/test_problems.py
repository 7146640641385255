"""A schedule that stops running jobs says so: in its list, the stream of events, the log and its channels."""

import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.features.schedules.clock import RARELY, set_back
from tests.support.receivers import ON_LOOPBACK, Receiver
from tests.support.rows import rows_of
from tests.support.stand_in import StandIn, roomy
from tests.support.terminal import Terminal
from tests.support.waiting import until

CONFIG = roomy(ON_LOOPBACK | {"projects": {"default": {"notify": ["fallback"]}, "other": {}}})
# By schedule: its event, words of the cause, and the channel that is told.
CASES = {
    "secret": ("refused", "KEY", "ops"),
    "default": ("refused", "KEY", "fallback"),
    "channel": ("refused", "gone", "fallback"),
    "silent": ("refused", "KEY", None),
    "content": ("refused", "KEY", None),
    "revoked": ("paused", "may no longer submit", "ops"),
    "offboarded": ("paused", "was offboarded", "ops"),
}


def tick(gateway, *names):
    for name in names:
        set_back(gateway, name, time.time())
    gateway.client().set_schedule("healthy", "true", cron=RARELY, notify="ops")  # This wakes the controller.


@pytest.fixture(scope="module")
def site(start_for_module):
    with StandIn() as ray, closing(Receiver()) as receiver:
        gateway = start_for_module(CONFIG, prepare=ray.prepare)
        client = gateway.client()
        for channel in ("ops", "fallback", "gone"):
            client.set_channel(channel, f"{receiver.url}/{channel}")
        client.set_secret("KEY", "a secret value")
        for name, notify in {"secret": "ops:failed", "default": [], "silent": "none", "content": "ops:started"}.items():
            client.set_schedule(name, "true", cron=RARELY, secrets=["KEY"], notify=notify)
        client.set_schedule("channel", "true", cron=RARELY, notify="gone")
        tokens = {name: client.create_token(name) for name in ("revoked", "offboarded")}
        for name, token in tokens.items():
            gateway.client(token.token).set_schedule(name, "true", cron=RARELY, notify="ops")
        client.delete_secret("KEY")
        client.delete_channel("gone")
        client.revoke_token(tokens["revoked"].id)
        client.offboard_user("offboarded")
        tick(gateway, *CASES.keys() - {"offboarded"})
        until(lambda: {info.name for info in client.schedules() if info.problem} == CASES.keys())
        receiver.wait_for(sum(channel is not None for *_, channel in CASES.values()))
        yield SimpleNamespace(gateway=gateway, client=client, receiver=receiver)


@pytest.mark.parametrize("name", CASES)
def test_the_api_the_stream_the_log_and_the_channel_give_the_cause(site, name):
    what, words, channel = CASES[name]
    info = site.client.schedule(name)
    assert (words in info.problem, info.paused) == (True, what == "paused")
    [event] = (event for event in site.client.events() if event.name == name)
    assert (event.kind, event.type, event.message) == ("schedule", f"schedule.{what}", info.problem)
    assert (event.user, event.job, event.state) == (info.user, None, None)
    assert f"event=schedule.{what} subject={name}" in site.gateway.log
    notices = [request for request in site.receiver.taken() if request.json["data"]["name"] == name]
    assert [request.path for request in notices] == ([f"/{channel}"] if channel else [])
    for notice in (request.json for request in notices):
        assert (notice["type"], notice["data"]["reason"]) == (event.type, info.problem)
        assert notice["data"]["link"].endswith(f"/schedules/{name}?project=default")


def test_the_commands_and_the_pages_give_the_cause(site, tmp_path):
    cli, problem = Terminal(tmp_path, site.gateway), site.client.schedule("secret").problem
    listed = dict(zip(cli.column("schedule ls", "NAME"), cli.column("schedule ls", "LAST"), strict=True))
    assert (listed["secret"], listed["healthy"]) == ("refused", "-")
    remarks = cli("schedule ls").stderr
    assert f"schedule secret could not submit its job: {problem}" in remarks
    assert "schedule revoked is paused: revoked, who set it" in remarks
    assert problem in cli("schedule show secret").stdout
    assert f"secret  schedule.refused  {problem}" in cli("events").stdout
    for path in ("/schedules", "/schedules/secret"):
        page = site.gateway.http().get(path).raise_for_status().text
        assert "refused" in page.lower() and "KEY" in page


def test_another_project_hears_nothing(site):
    assert not list(site.gateway.client(project="other").events())


def test_the_problem_goes_once_it_is_mended_and_its_events_expire(site):
    site.client.set_secret("KEY", "a secret value")
    tick(site.gateway, "secret")
    until(lambda: not site.client.schedule("secret").problem)
    assert site.client.schedule("secret").last_job
    assert not site.client.set_schedule("channel", "true", cron=RARELY).problem
    site.gateway.token_for("revoked")
    assert not site.client.resume_schedule("revoked").problem

    site.gateway.reconfigure(CONFIG | {"retention": {"events": "1ms"}})
    until(lambda: {row["kind"] for row in rows_of(site.gateway, "events")} == {"job"})
