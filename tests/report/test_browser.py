"""The report in Chromium, which must be on PATH or in $CHROMIUM. With $SCREENSHOTS, pictures go to that folder."""

import os
import shutil
from pathlib import Path

import pytest

import stageplan as sp
from benchmarks.support.large_models import on_meta, planner_for
from tests.support.plans import NAMES, plan_with_odd_names

pytestmark = pytest.mark.long
PLANS = {
    "small": plan_with_odd_names,
    "405B": lambda: planner_for(on_meta("405B"), 2048).search(sp.Cluster.preset("h100-sxm", nodes=2048)),
}
SECTIONS = ["Stages on the cluster", "The schedule", "Memory", "Where the time goes", "Sharding", "Runners-up"]


@pytest.mark.parametrize("name", PLANS)
def test_the_report_fits_a_laptop_and_a_phone(name, tmp_path):
    from playwright.sync_api import sync_playwright

    browser_path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not browser_path:
        pytest.skip("Install Chromium, or set CHROMIUM to its path.")
    (path := tmp_path / "plan.html").write_text(PLANS[name]().to_html(), "utf-8")
    assert path.stat().st_size < 2 * 10**6
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=browser_path) as browser:
        for width in (1280, 375):
            page, requests, events = browser.new_page(viewport={"width": width, "height": 800}), [], []
            page.on("request", lambda request, seen=requests: seen.append(request.url))
            for kind in ("dialog", "pageerror", "console"):
                page.on(kind, lambda event, seen=events: seen.append(event))
            page.goto(path.as_uri())
            assert requests == [path.as_uri()] and not events and not page.locator("script, img").count()
            assert page.locator("h2").all_inner_texts() == SECTIONS
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert all(picture.bounding_box()["width"] > width * 0.4 for picture in page.locator("svg").all())
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(folder) / f"{name}-{width}.png", full_page=True)
            closed = page.locator("details:not([open])").first
            assert not closed.locator("table").is_visible()
            table = closed.locator("table").element_handle()
            closed.locator("summary").click()
            assert table.is_visible()
            if name == "small":
                assert all(module in page.inner_text("body") for module in NAMES)
