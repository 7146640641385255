"""The scripts, under sizes and faults that the stand-in for Ray gives cheaply."""

from playwright.sync_api import expect

from tests.support.gateway import reaches
from tests.support.waiting import until

VISIBLE_LINES = """box => {
  const { top, bottom } = box.getBoundingClientRect();
  const isVisible = (line) => line.getBoundingClientRect().bottom > top && line.getBoundingClientRect().top < bottom;
  return [...box.querySelectorAll(":scope > div > div")].filter(isVisible).map((line) => line.textContent);
}"""
OUT_OF_SIGHT = "links => links.filter((a) => a.getBoundingClientRect().right > innerWidth).map((a) => a.textContent)"


def visible(log):
    return log.evaluate(VISIBLE_LINES)


def numbers_held(log):
    return [int(line.split()[1]) for line in log.locator("> div > div").all_text_contents()]


def test_a_200_mb_log_is_read_and_searched_without_being_loaded(staged, page):
    job = staged.client().submit("echo first; bytes 100000000; echo the needle; bytes 100000000; echo last")
    job.wait()
    page.goto(f"{staged.url}/jobs/{job.id}")
    log = page.get_by_role("log")
    until(lambda: "last" in visible(log))
    page.get_by_role("button", name="Start").click()
    until(lambda: "first" in visible(log))

    page.keyboard.press("/")
    page.keyboard.type("Needle")
    expect(page.locator("job-log output")).to_have_text("1 matching line")
    log.get_by_role("button", name="the needle").click()
    until(lambda: "the needle" in visible(log)[1:])
    fetched = page.evaluate("performance.getEntriesByType('resource').reduce((sum, e) => sum + e.decodedBodySize, 0)")
    assert fetched < 1_000_000


def test_scrolling_through_a_log_skips_nothing_and_holds_a_bounded_part(staged, page):
    job = staged.client().submit("lines 6000")
    job.wait()
    page.goto(f"{staged.url}/jobs/{job.id}")
    log = page.get_by_role("log")
    for goal, top in (("line 6000", 10**9), ("line 1", 0), ("line 6000", 10**9)):

        def arrived(goal=goal, top=top):
            log.evaluate("(box, top) => { box.scrollTop = top }", top)
            held = numbers_held(log) or [0]
            assert held == list(range(held[0], held[-1] + 1))
            assert len(held) < 3000
            return goal in visible(log)

        until(arrived)

    page.get_by_label("Position in the log").fill("500")
    until(lambda: any(2500 < int(line.split()[1]) < 3500 for line in visible(log)))


def test_a_reader_who_scrolls_up_is_left_there_until_they_follow_again(staged, stand_in, page):
    job = staged.client().submit("lines 60; hold; echo later; sleep 600")
    page.goto(f"{staged.url}/jobs/{job.id}")
    log, follow = page.get_by_role("log"), page.get_by_role("button", name="Follow")
    log.wait_for()
    until(lambda: "line 60" in visible(log))
    log.press("Home")
    expect(follow).to_have_attribute("aria-pressed", "false")
    stand_in.release()
    expect(log).to_contain_text("later")
    assert "later" not in visible(log)
    follow.click()
    until(lambda: "later" in visible(log))


def test_a_page_outlasts_a_restart_of_the_gateway_but_not_its_token(staged, stand_in, page):
    made = staged.client().create_token("vision")
    page.goto(staged.client(made.token).sign_in_link())
    job = staged.client().submit("echo before; flaky 1; hold; echo after; sleep 600", retries=1)
    page.goto(f"{staged.url}/jobs/{job.id}")
    lines = page.locator("#log-2 .terminal > div > div")
    expect(lines).to_have_text(["before"])

    staged.kill()
    expect(page.locator("#offline")).to_be_visible()
    stand_in.release()
    staged.start()
    expect(lines).to_have_text(["before", "after"])
    expect(page.locator("#offline")).to_be_hidden()

    staged.client().revoke_token(made.id)
    expect(page.get_by_role("alert")).to_contain_text("revoked")


def test_filters_apply_as_they_are_typed_and_stay_in_the_address(staged, page):
    client = staged.hold_queues().client()
    for name in ("apple", "banana"):
        client.submit("true", id=name)
    links = page.locator(".jobs tbody a")
    expect(links).to_have_text(["banana", "apple"])
    page.keyboard.press("/")
    page.keyboard.type("app")
    expect(links).to_have_text(["apple"])
    assert page.url == f"{staged.url}/?search=app"

    links.focus()
    client.submit("true", id="pineapple")
    expect(links).to_have_text(["pineapple", "apple"])
    expect(links.last).to_be_focused()
    page.get_by_role("link", name="Failed").click()
    expect(page.get_by_text("No job matches")).to_be_visible()
    expect(page.get_by_role("searchbox")).to_have_value("app")


def test_no_page_is_wider_than_a_phone(staged, page):
    client, word = staged.client(staged.token_for("w" * 100, role="admin")), "w" * 200
    client.push_program("w" * 40, "true", description=word, arguments_schema={"properties": {word: {"enum": [word]}}})
    reaches(client.submit(f"echo {word}; exit 1", id=word, metadata={word: word}), "failed")
    staged.hold_queues()
    client.submit("true", id="v" * 200)
    client.set_schedule("w" * 40, f"echo {word}", cron="0 0 29 2 *")
    page.set_viewport_size({"width": 360, "height": 700})
    for path in (
        "",
        f"jobs/{word}",
        "queues",
        "clusters",
        "programs",
        f"programs/default/{'w' * 40}",
        "serve",
        "tokens",
        "schedules",
        f"schedules/{'w' * 40}",
        "usage",
        "files",
        "channels",
        f"jobs/{word}/diff?since={'v' * 200}",
    ):
        assert page.goto(f"{staged.url}/{path}").ok
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert page.locator(".top > nav a, .tabs a").evaluate_all(OUT_OF_SIGHT) == [], path
