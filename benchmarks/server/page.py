"""How old the newest point is on the page of a run with 1,024 ranks, in a real browser."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.figures import Figure
from benchmarks.server.fleet import RUN_ID, Shape
from benchmarks.server.ingest import RANKS
from benchmarks.server.trial import WARM_UP_S, trial

MEASURED_S, TARGET_S = 40, 3
# Of the line charts in view, the one that is furthest behind.
_AGE_S = """() => {
  const inView = [...document.querySelectorAll(".js-plotly-plot")].filter((plot) => {
    const { top, bottom } = plot.getBoundingClientRect();
    return bottom > 0 && top < innerHeight && plot.data.some((trace) => !trace.z);
  });
  const newest = inView.map((plot) =>
    Math.max(...plot.data.flatMap((trace) => trace.x.filter(Boolean).map((x) => +new Date(x)))));
  return newest.length ? (Date.now() - Math.min(...newest)) / 1000 : null;
}"""


def measure(folder: Path) -> Iterator[Figure]:
    with trial(folder, Shape(RANKS)) as running, sync_playwright() as playwright:
        time.sleep(WARM_UP_S)
        path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        browser = playwright.chromium.launch(executable_path=path, args=["--no-proxy-server"])
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(f"{running.servers[0].url}/runs/{RUN_ID}")
        for section in ("steps", "gpus"):
            page.locator(f".panels.{section} .js-plotly-plot").first.scroll_into_view_if_needed()
            time.sleep(TARGET_S)
            ages_s, deadline = [], time.monotonic() + MEASURED_S / 2
            while time.monotonic() < deadline:
                ages_s.append(page.evaluate(_AGE_S))
                time.sleep(0.3)
            usual_s, high_s = np.quantile(ages_s, (0.5, 0.95))
            yield Figure(
                f"Age of the newest point at {RANKS:,} ranks, {section}",
                f"{usual_s:.1f} s, and {high_s:.1f} s at p95",
                f"{TARGET_S} s",
                bool(high_s <= TARGET_S),
            )
