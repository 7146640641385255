"""Text can be read in the light and the dark scheme, by WCAG 2's measure of contrast."""

import pytest

from tests.support.gateway import reaches

LEAST_CONTRAST = 4.5
# A canvas blends the backgrounds, and turns any notation of a colour into sRGB.
TEXTS = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const paint = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    return [...canvas.getImageData(0, 0, 1, 1).data].slice(0, 3);
  };
  const behind = (box) => box && (behind(box.parentElement), paint(getComputedStyle(box).backgroundColor));
  const hasText = (box) => [...box.childNodes].some((node) => node instanceof Text && node.data.trim());
  return [...document.body.querySelectorAll(":not(:disabled)")]
    .filter((element) => hasText(element) && element.checkVisibility())
    .map((element) => [element.textContent.trim(), behind(element), paint(getComputedStyle(element).color)]);
}"""


def luminance(colour):
    red, green, blue = (c / 255 / 12.92 if c <= 10 else ((c / 255 + 0.055) / 1.055) ** 2.4 for c in colour)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast(*colours):
    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_stands_out_from_its_background(staged, page, scheme):
    client = staged.client()
    for state, command in {"succeeded": "echo done", "failed": "exit 1", "running": "hold"}.items():
        reaches(client.submit(command, id=state), state)
    staged.hold_queues()
    client.submit("true", id="queued")
    client.submit("true", id="stopped").stop()
    client.set_schedule("leap", "true", cron="0 0 29 2 *")
    page.emulate_media(color_scheme=scheme)
    page.goto(staged.url)
    sections = page.locator(".top > nav a").evaluate_all("links => links.map((a) => a.href)")
    for url in [*sections, *(f"{staged.url}/jobs/{info.id}" for info in client.jobs())]:
        assert page.goto(url).ok
        texts = page.evaluate(TEXTS)
        assert (luminance(texts[0][1]) < 0.5) == (scheme == "dark")
        assert [text for text, *colours in texts if contrast(*colours) < LEAST_CONTRAST] == [], url
