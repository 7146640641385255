"""Searching a log that is still being written."""

from playwright.sync_api import expect

from tests.support.waiting import until

IS_IN_VIEW = """mark => {
  const [own, box] = [mark, mark.closest(".terminal")].map((element) => element.getBoundingClientRect());
  return own.top >= box.top && own.bottom <= box.bottom;
}"""


def hexed(text):
    return f"hex {text.encode().hex()}"


def test_a_line_that_is_being_written_matches_once_and_a_retry_leaves_the_search(staged, stand_in, page):
    start, rest = hexed("loss 1\rloss 2, nee"), hexed("dle\n")
    job = staged.client().submit(f"{start}; hold; {rest}; flaky 1; sleep 600", retries=1)
    page.goto(f"{staged.url}/jobs/{job.id}")
    search, status, log = page.get_by_role("searchbox"), page.locator("job-log output"), page.get_by_role("log")
    search.fill("loss")
    for _ in range(3):
        with page.expect_response(lambda response: "search=loss" in response.url):
            pass
    expect(status).to_have_text("1 matching line")
    search.fill("needle")
    expect(status).to_have_text("0 matching lines")
    stand_in.release()
    expect(log.get_by_role("button")).to_have_text(["loss 2, needle"])

    until(lambda: job.attempts()[-1].number == 2 and job.attempts()[-1].log_size)
    expect(page.locator("#events")).to_contain_text("retry 1 of 1")
    expect(page.locator("#state")).to_contain_text("running", ignore_case=True)
    expect(page.locator("#log-1").get_by_role("searchbox")).to_have_value("needle")


def test_a_match_is_marked_in_its_place_and_leads_to_the_next(staged, page, tmp_path):
    (tmp_path / "text").write_text("x" * 300_000 + " first needle " + "x" * 90_000 + "\n" * 2000 + "second needle\n")
    job = staged.client().submit("cat text", working_dir=tmp_path)
    job.wait()
    page.goto(f"{staged.url}/jobs/{job.id}")
    status, log = page.locator("job-log output"), page.get_by_role("log")
    page.get_by_role("searchbox").fill("needle")
    log.get_by_role("button", name="first needle").click()
    for button, number, words in ((None, 1, "first"), ("Next", 2, "second"), ("Previous", 1, "first")):
        if button:
            page.get_by_role("button", name=button).click()
        expect(status).to_have_text(f"Match {number} of 2")
        expect(log.locator(".found")).to_contain_text(f"{words} needle")
        until(lambda: log.locator(".found mark").evaluate(IS_IN_VIEW))
    expect(page.get_by_role("searchbox")).to_have_value("needle")

    page.route("**/log/1?*search=other*", lambda route: None)
    page.get_by_role("searchbox").fill("other")
    expect(status).to_have_text("Searching…")
    expect(log).to_be_empty()
    page.unroute_all(behavior="ignoreErrors")


def test_what_is_typed_stays_while_a_fast_log_is_followed(staged, page):
    job = staged.client().submit("; ".join(["bytes 300000; sleep 0.2"] * 100))
    page.goto(f"{staged.url}/jobs/{job.id}")
    page.get_by_role("searchbox").press_sequentially("a long search, typed slowly", delay=100)
    expect(page.get_by_role("searchbox")).to_have_value("a long search, typed slowly")
