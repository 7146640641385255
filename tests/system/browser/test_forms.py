"""Forms, filters and files, as a hand uses them."""

from playwright.sync_api import expect

SCHEMA = {"properties": {"sep": {"type": "string", "default": ","}, "query": {"type": "string"}}}
SEND_TWICE = """form => {
  const held = [];
  addEventListener("submit", (event) => held.push(event.defaultPrevented));
  form.requestSubmit();
  form.requestSubmit();
  return held;
}"""


def test_a_job_gets_what_was_typed_after_a_turn_through_json(staged, page):
    client = staged.client()
    client.push_program("report", "true", arguments_schema=SCHEMA)
    page.goto(f"{staged.url}/programs/default/report")
    page.get_by_label("sep").fill(" ")
    page.get_by_label("query").fill("\nSELECT 1 -- all\nFROM t")
    page.get_by_role("button", name="Write as JSON").click()
    page.get_by_role("button", name="Use the form").click()
    page.get_by_label("Job id").fill("typed")
    page.keyboard.press("Enter")
    expect(page.locator("#state")).to_have_text("Succeeded")
    assert client.job("typed").arguments() == {"sep": " ", "query": "\nSELECT 1 -- all\nFROM t"}


def test_a_cleared_field_does_not_get_its_default_back(staged, page):
    client = staged.client()
    rate = {"type": ["number", "null"], "default": 0.1}
    client.push_program("cleared", "true", arguments_schema={"properties": SCHEMA["properties"] | {"rate": rate}})
    page.goto(f"{staged.url}/programs/default/cleared")
    page.get_by_label("sep").clear()
    page.get_by_label("rate").clear()
    page.get_by_label("Job id").fill("cleared")
    page.keyboard.press("Enter")
    expect(page.locator("#state")).to_have_text("Succeeded")
    assert client.job("cleared").arguments() == {"sep": "", "rate": None}


def test_rerun_does_not_take_the_place_of_stop(staged, stand_in, page):
    job = staged.client().submit("hold")
    page.goto(f"{staged.url}/jobs/{job.id}")
    stop = page.get_by_role("button", name="Stop", exact=True)
    place = stop.bounding_box()
    stand_in.release()
    expect(stop).to_be_disabled()
    assert stop.bounding_box() == place
    expect(page.get_by_role("button", name="Rerun")).to_be_enabled()


def test_a_second_click_does_not_lose_a_new_token(staged, page):
    page.goto(f"{staged.url}/tokens")
    page.get_by_label("User").fill("ada")
    assert page.locator("form.card").evaluate(SEND_TWICE) == [False, True]
    expect(page.locator("#made")).to_contain_text("rg_")
    assert [token.user for token in staged.client().tokens()].count("ada") == 1


def test_typing_after_a_tab_is_kept_and_signing_out_elsewhere_closes_an_ended_job(staged, page):
    staged.client().submit("true", id="wanted").wait()
    staged.client().submit("true", id="other").wait()
    page.get_by_role("link", name="Succeeded").click()
    page.keyboard.type("/want")
    expect(page.locator("tbody tr")).to_have_count(1)
    assert page.url.endswith("?state=succeeded&search=want")

    page.get_by_role("link", name="wanted").click()
    expect(page.locator("#state")).to_have_text("Succeeded")
    other = page.context.new_page()
    other.goto(staged.url)
    other.get_by_role("button", name="admin").click()
    other.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_files_are_found_and_fetched_on_a_narrow_page(staged, page):
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(f"{staged.url}/files")
    expect(page.get_by_role("heading", name="No files")).to_be_visible()
    for name in ("in/data.csv", f"out/{'long' * 40}.csv"):
        staged.http().put(f"/v1/files/{name}", content=name).raise_for_status()
    page.keyboard.type("/out")
    with page.expect_download() as download:
        page.get_by_role("link", name="out/long").click()
    assert download.value.path().read_text().startswith("out/long")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
