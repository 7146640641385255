import time

from playwright.sync_api import expect

from tests.support.usage import add_to_ledger


def test_usage_is_drawn_regrouped_and_downloaded(staged, page):
    noon = time.time() // 86400 * 86400 - 43200
    rows = [
        {"user": f"user-{day % 2}", "metadata": {"team": "vision"}, "admitted_at": start, "ended_at": start + 3600}
        for day, start in enumerate(range(int(noon), int(noon) - 5 * 86400, -86400))
    ]
    add_to_ledger(staged, *rows)
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("img", name="CPU hours: at most 1.00 a day").locator("path")).to_have_count(5)
    expect(page.locator("#rows td.main")).to_have_text(["user-0", "user-1", "Total"])

    page.get_by_label("By", exact=True).fill("team")
    page.get_by_role("button", name="Show").click()

    expect(page.locator("#rows td.main")).to_have_text(["vision", "Total"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert download.value.path().read_text().splitlines()[1].startswith("default,vision,5,5.0,")
