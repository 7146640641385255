"""The pages of arrays and pipelines."""

from playwright.sync_api import expect

from tests.support.gateway import reaches


def test_a_pipeline_is_a_live_graph_and_what_is_left_can_be_rerun(staged, stand_in, page):
    steps = {
        "prepare": {"command": "hold"},
        "train": {"command": "true", "after": ["prepare"], "array": "0-2"},
        "check": {"command": "exit 3", "after": ["prepare"]},
        "report": {"command": "true", "after": ["train", "check"]},
        "tidy": {"command": "true", "after_any": ["report"]},
    }
    job = staged.client().submit(steps=steps, id="nightly")
    page.goto(staged.url)
    expect(page.locator("table.jobs tbody tr")).to_have_count(1)
    page.get_by_role("link", name="nightly").click()
    graph = page.locator(".graph")
    expect(graph.locator("a.running")).to_contain_text("prepare")
    expect(graph.locator("path")).to_have_count(5)
    left = [graph.locator("a", has_text=f"{step}:").bounding_box()["x"] for step in steps]
    assert left[0] < left[1] == left[2] < left[3] < left[4]

    stand_in.release()
    reaches(job, "failed")
    expect(graph.locator("a.failed")).to_contain_text("check")
    page.get_by_role("button", name="Rerun what is left").click()
    expect(page.get_by_role("heading", level=1)).not_to_have_text("nightly")
    graph.locator("a", has_text="check:").click()
    expect(page.locator("#details")).to_contain_text("Member of")


def test_an_array_of_10_000_is_a_grid_with_a_table_that_sorts(staged, page):
    rows = [{"rate": (index * 7) % 1000, "name": "<b>text</b>"} for index in range(10_000)]
    staged.hold_queues().client().map("true", rows, id="sweep")
    page.goto(f"{staged.url}/jobs/sweep")
    expect(page.locator(".member-grid a")).to_have_count(1000)
    first_row = page.locator(".results tbody tr").first.locator("td")
    for expected in (["0", "Queued", "0", "<b>text</b>"], ["857", "Queued", "999", "<b>text</b>"]):
        page.get_by_role("link", name="rate").click()
        expect(first_row).to_have_text(expected)
    page.get_by_role("link", name="Next").click()
    expect(first_row.first).to_have_text("1857")
    first_row.first.get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("sweep_1857")
