"""Renders docs/site.png from the committed records: `python benchmarks/site_picture.py [RUNS [SUITE]]`.

It needs Playwright, and Chromium on the PATH.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Browser, Playwright, sync_playwright

from bench.report.rendering import render

CHECKOUT = Path(__file__).resolve().parents[1]
_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


def launch_chromium(playwright: Playwright) -> Browser:
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS.split())


def main(runs: Path = CHECKOUT / "leaderboards", suite: str = "cifar10-lt") -> None:
    picture = CHECKOUT / "docs" / "site.png"
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        render(Path(runs), suite=suite, format="html", out=Path(folder))
        page = launch_chromium(playwright).new_page(viewport={"width": 1240, "height": 400})
        page.goto(Path(folder, "index.html").as_uri())
        bottom = page.locator("section").first.evaluate("section => section.getBoundingClientRect().bottom")
        page.screenshot(
            path=picture, full_page=True, clip={"x": 0, "y": 0, "width": 1240, "height": bottom + 14}
        )
    print(picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
