"""Chromium, and what every page must meet in it. SCREENSHOTS names a folder for pictures."""

import contextlib
import os

from playwright.sync_api import sync_playwright

from tests.harness import needs
from tests.harness.waiting import TIMEOUT

DESK, PHONE = {"width": 1150, "height": 900}, {"width": 390, "height": 844}
_FLAWS = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c <= 10 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4);
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const behind = (element) => {
    const colour = channels(getComputedStyle(element).backgroundColor);
    return colour[3] === 0 ? behind(element.parentElement) : colour;
  };
  const width = document.documentElement.clientWidth, flaws = [];
  if (document.documentElement.scrollWidth > width) flaws.push("the page scrolls sideways");
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let text; (text = walker.nextNode()); ) {
    const element = text.parentElement, range = document.createRange();
    if (!text.data.trim() || !element.checkVisibility()) continue;
    const pair = [channels(getComputedStyle(element).color), behind(element)].map(luminance);
    const contrast = (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
    if (contrast < 4.5) flaws.push(`contrast ${contrast.toFixed(2)}: ${text.data}`);
    range.selectNode(text);
    const isCommand = element.closest(".runbook pre");
    if (range.getBoundingClientRect().right > width && !isCommand) flaws.push(`cut: ${text.data}`);
    const isShortWord = element.matches("td") && /^\\w{2,24}$/.test(text.data);
    if (isShortWord && range.getClientRects().length > 1) flaws.push(`broken: ${text.data}`);
  }
  return flaws;
}"""


@contextlib.contextmanager
def chromium():
    path = needs.program("chromium", "chromium-browser", "google-chrome")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=offline)


def new_page(browser, **context):
    page = browser.new_context(viewport=DESK, **context).new_page()
    page.set_default_timeout(1000 * TIMEOUT)
    return page


def check_looks(page, name):
    """At both widths, light and dark: all text is on the screen, whole, and at WCAG's contrast."""
    for size, scheme in [(PHONE, "light"), (PHONE, "dark"), (DESK, "dark"), (DESK, "light")]:
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{size['width']}-{scheme}.png", full_page=True)
        assert page.evaluate(_FLAWS) == [], (size, scheme)
