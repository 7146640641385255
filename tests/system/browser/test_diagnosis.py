"""A job's workers and stacks on its page."""

from playwright.sync_api import expect

from tests.support.gateway import reaches


def test_the_workers_log_is_live_and_the_stacks_are_one_click_away(staged, stand_in, page):
    reaches(job := staged.client().submit("init; echo began; hold"), "running")
    stand_in.set_stacks({99: (200, 'Process 99: python\n\nThread 99 (idle): "MainThread"\n    main (fit.py:3)\n')})
    page.goto(f"{staged.url}/jobs/{job.id}")
    expect(page.get_by_role("log")).to_contain_text("began")
    page.get_by_role("link", name="Workers").click()
    stand_in.worker_prints(job.id, b":task_name:fit\n<b>epoch 1</b>\n")
    expect(page.get_by_role("log")).to_have_text("[task fit, pid 1, node 10.0.0.1] <b>epoch 1</b>")
    page.get_by_role("link", name="Stacks").click()
    expect(page.get_by_role("main")).to_contain_text("main (fit.py:3)")
