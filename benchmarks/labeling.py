"""Times the labeling page in Chromium, and `suggest`, once the features are known.

python -m benchmarks.labeling PHOTOS [--keys N] [--pause SECONDS]

It plays a user who labels each image with the name of its folder, at a steady pace.
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from benchmarks import commands

STARTS = 3
# Notes when the page has each key, paints each image, and hears of each label.
CLOCK = """
window.clock = {keys: [], painted: [], saved: [], reflected: []};
addEventListener("submit", event => clock.keys.push(event.timeStamp), true);
addEventListener("DOMContentLoaded", () => new MutationObserver(async () => {
  await document.querySelector("#photo").decode();
  requestAnimationFrame(() => clock.painted.push(performance.now()));
}).observe(document.querySelector("#frame"), {childList: true}));
const parse = Response.prototype.json;
Response.prototype.json = async function () {
  const body = await parse.call(this);
  const count = body.state.classes.reduce((sum, x) => sum + x.learned, 0);
  while (clock.saved.length < count) clock.saved.push(performance.now());
  const learned = body.state.num_learned;
  while (clock.reflected.length < learned) clock.reflected.push(performance.now());
  return body;
};
"""


@contextlib.contextmanager
def opened(browser, photos, folder):
    """Yields the page once it shows an image, the seconds to then, and the process."""
    start, program = time.perf_counter(), Path(sys.executable).with_name("fullmatch")
    line = [program, "label", photos, "--labels=labels.csv", "--no_browser"]
    with subprocess.Popen(
        line, cwd=folder, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            (page := browser.new_page()).add_init_script(CLOCK)
            page.goto(process.stdout.readline().split()[1])
            page.locator("#photo[data-id]").wait_for(timeout=0)
            yield page, time.perf_counter() - start, psutil.Process(process.pid)
            page.close()
        finally:
            process.kill()


def play(page, count, pause):
    """Returns the seconds from each key to each event of `CLOCK`."""
    for _ in range(count):
        page.fill("#name", Path(page.inner_text("#caption")).parent.name)
        page.keyboard.press("Enter")
        time.sleep(pause)
    while len((clock := page.evaluate("clock"))["reflected"]) < count:
        time.sleep(0.1)
    keys = np.array(clock.pop("keys"))
    return {name: (x[-count:] - keys) / 1000 for name, x in clock.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--keys", type=int, default=60)
    parser.add_argument("--pause", type=float, default=1)
    options = parser.parse_args()
    photos = options.photos.absolute()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with opened(browser, photos, folder) as (_, seconds, _):
            print(f"The first start, which may compute features: {seconds:.1f} s")
        with opened(browser, photos, folder) as (page, seconds, process):
            print(f"A start with no labels: {seconds:.1f} s")
            for name, x in play(page, options.keys, options.pause).items():
                print(
                    f"Until {name}: median {np.median(x):.3f} s, worst {x.max():.3f} s"
                )
            print(f"Memory: {process.memory_info().rss / 1e9:.1f} GB")
        for _ in range(STARTS):
            with opened(browser, photos, folder) as (_, seconds, _):
                print(f"A start with those labels: {seconds:.1f} s")
        line = [
            "suggest",
            "--unlabeled",
            photos,
            "--count=40",
            "--output=suggested.csv",
        ]
        print(f"suggest: {commands.seconds(line, folder, {}):.1f} s")


if __name__ == "__main__":
    main()
