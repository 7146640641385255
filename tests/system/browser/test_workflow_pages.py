"""The pages of schedules, channels and the difference between two jobs."""

import contextlib

from playwright.sync_api import expect

from tests.support.receivers import ON_LOOPBACK, Receiver
from tests.support.stand_in import roomy


def test_a_schedule_is_run_paused_and_removed_by_keyboard(staged, page):
    page.goto(f"{staged.url}/schedules")
    expect(page.get_by_role("heading", name="No schedules")).to_be_visible()
    staged.client().set_schedule("yearly", "echo hello", cron="0 0 29 2 *")
    page.get_by_role("link", name="yearly").press("Enter")

    page.get_by_role("button", name="Run now").press("Enter")
    expect(page.get_by_role("log")).to_contain_text("hello")
    page.goto(f"{staged.url}/schedules/yearly")
    expect(page.locator("#history")).to_contain_text("Succeeded")
    page.get_by_role("button", name="Pause").press("Enter")
    expect(page.locator("#state")).to_have_text("Paused")

    page.get_by_role("button", name="Remove", exact=True).press("Enter")
    page.get_by_role("button", name="Remove the schedule").press("Enter")
    expect(page.get_by_role("heading", name="No schedules")).to_be_visible()


def test_a_delivery_appears_and_leads_to_its_job_but_the_channels_address_stays_hidden(start_gateway, stand_in, page):
    gateway = start_gateway(roomy(ON_LOOPBACK), prepare=stand_in.prepare)
    client = gateway.client()
    page.goto(client.sign_in_link())
    page.goto(f"{gateway.url}/channels")
    expect(page.get_by_role("heading", name="No channels")).to_be_visible()
    with contextlib.closing(Receiver()) as receiver:
        client.set_channel("ops", f"{receiver.url}/hush")
        client.submit("exit 3", id="train", notify=["ops"])
        expect(page.locator("#channel-ops")).to_contain_text("Delivered")
    assert "hush" not in page.content()
    page.get_by_role("link", name="train").press("Enter")
    expect(page.locator("#state")).to_have_text("Failed")


def test_two_jobs_differ_in_their_variables_and_their_code(staged, page, tmp_path):
    (code := tmp_path / "code").mkdir()
    for name, rate in (("monday", "0.1"), ("tuesday", "<b>10</b>")):
        (code / "train.py").write_text(f"RATE = {rate}\n")
        staged.client().submit("true", id=name, working_dir=code, env={"DAY": name}).wait()
    page.goto(f"{staged.url}/jobs/tuesday/diff?since=monday")
    expect(page.get_by_role("row", name="Variables DAY")).to_contain_text("<redacted>")
    expect(page.locator(".removed")).to_have_text("-RATE = 0.1")
    expect(page.locator(".added")).to_have_text("+RATE = <b>10</b>")
