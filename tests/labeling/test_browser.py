"""The real command and a real browser, by keyboard alone."""

import contextlib
import shutil
import signal
import subprocess
import sys
import urllib.parse
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

import fullmatch_jax
from tests.fitting.shared import SMALL, read_csv
from tests.helpers import class_of

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
NAMES = ("<img src=x onerror=alert(1)>", "=1+1", "été")

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextlib.contextmanager
def serving(photos, *flags):
    """Yields the command's process, and its link."""
    line = [Path(sys.executable).with_name("fullmatch"), "label", photos, *flags]
    line += ["--no_browser", f"--backbone={SMALL['backbone']}", "--config.image_size=8"]
    # A background job ignores Ctrl-C, and the command would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        line, cwd=photos.parent, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, process.stdout.readline().split()[1]
        finally:
            process.kill()


@pytest.fixture
def open_tab(browser):
    """Opens links, and fails a test whose page has an error or asks another host."""
    context, faults = browser.new_context(), []
    context.on("weberror", lambda x: faults.append(x.error))
    context.on("dialog", faults.append)
    context.on("request", lambda x: "//127.0.0.1:" in x.url or faults.append(x.url))

    def open_link(link):
        (page := context.new_page()).goto(link)
        expect(page.locator("#photo[data-id]")).to_be_visible()
        return page

    yield open_link
    context.close()
    assert not faults


def showing(page):
    expect(page.locator("#single")).to_be_visible()
    expect(page.locator("#photo")).to_have_js_property("naturalWidth", 8)
    return page.inner_text("#caption")


def press(page, key, status):
    page.keyboard.press(key)
    expect(page.locator("#status")).to_contain_text(status)


def label(page):
    """Gives the photo its true class, by its key if it has one."""
    name = NAMES[class_of(photo := showing(page))]
    known = page.locator("#classes .name").all_inner_texts()
    if name not in known:
        if known:  # Until then, the box has the focus.
            page.keyboard.press("n")
        page.keyboard.type(name)
    press(
        page,
        str(known.index(name) + 1) if name in known else "Enter",
        f"Saved: {photo} as",
    )
    return {photo: name}


def stored(photos):
    rows = read_csv(photos / "labels.csv")
    return {
        x["path"].removeprefix("./"): x["label"].removeprefix("'")
        for x in rows
        if x["label"]
    }


def test_from_no_labels_to_a_run_that_predicts(loose_photos, open_tab):
    (loose_photos.parent / "runs" / "photos" / "of another project").mkdir(parents=True)
    run = loose_photos.parent / "runs" / "photos-2"
    for path in list(loose_photos.iterdir()):
        path.rename(path.with_suffix(".<b>&amp;.png"))
    with serving(loose_photos) as (process, link):
        page, given = open_tab(link), {}
        listening = psutil.Process(process.pid).net_connections()
        assert {x.laddr.ip for x in listening} == {"127.0.0.1"}
        expect(page.locator("#finish")).to_be_disabled()
        for _ in range(6):
            given |= label(page)
            assert stored(loose_photos) == given

        photo = showing(page)
        expect(page.locator("#question")).to_contain_text("Is this")
        press(page, "s", f"Skipped {photo}")
        press(page, "u", "Undone")
        guess = page.inner_text("#classes .guess .name")
        press(page, "Enter", f"Saved: {photo} as {guess}")
        press(page, "u", "Undone")
        assert showing(page) == photo and stored(loose_photos) == given
        page.keyboard.press("z")
        expect(page.locator("#zoomed img")).to_have_js_property("naturalWidth", 8)
        page.keyboard.press("Escape")

        page.keyboard.press("g")
        expect(page.locator("#grid button").first).to_be_focused()
        page.keyboard.press("ArrowRight")
        page.keyboard.press("Space")
        tiles = [x.get_attribute("title") for x in page.locator("#grid button").all()]
        for tile in page.locator("#grid img").all():
            expect(tile).to_have_js_property("naturalWidth", 8)
        press(page, "Enter", f"Saved: {len(tiles) - 1} photos")
        given |= dict.fromkeys(tiles[:1] + tiles[2:], guess)
        assert len(tiles) > 5 and stored(loose_photos) == given

        page.keyboard.press("r")
        expect(page.locator("#confirm")).to_be_hidden()
        for _ in range(5):
            given |= label(page)
        expect(page.locator("#estimate-note")).to_contain_text("of 5 held-out photos")
        expect(page.locator("#trend")).to_contain_text("of the guesses")
        assert (
            stored(loose_photos) == given
            and not page.locator("main b, aside img").count()
        )

        page.keyboard.press("f")
        expect(page.locator("#score")).to_contain_text("balanced accuracy")
        assert str(run) in page.inner_text("#commands")
        page.keyboard.press("Enter")
        expect(page.locator("#labeling")).to_be_visible()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    found = fullmatch_jax.predict(run, loose_photos.parent / "classes" / "test")
    right = [
        NAMES[class_of(x)] == y for x, y in zip(found.paths, found.labels, strict=True)
    ]
    assert sum(right) >= 19


def test_a_kill_a_second_tab_and_an_edit_lose_nothing(loose_photos, open_tab):
    table, given = loose_photos / "labels.csv", {}
    with serving(loose_photos, f"--classes={','.join(NAMES)}") as (process, link):
        page = open_tab(link)
        for _ in range(4):
            given |= label(page)
        process.kill()
        expect(page.locator("#offline")).to_contain_text("Run fullmatch label again")
        page.keyboard.press("1")
    assert stored(loose_photos) == given

    with serving(loose_photos, f"--port={urllib.parse.urlsplit(link).port}") as (
        _,
        link,
    ):
        expect(page.locator("#offline")).to_contain_text("earlier start")
        page, other = open_tab(link), open_tab(link)
        expect(page.locator("#totals")).to_contain_text("4 labels")
        old, photo = table.read_bytes(), showing(page)
        assert photo not in given and showing(other) == photo
        given |= label(page)
        wrong = [
            x != given[photo] for x in other.locator("#classes .name").all_inner_texts()
        ]
        press(other, str(wrong.index(True) + 1), "Not saved")
        press(other, "s", "Skipped")
        expect(other.locator("#unsaved")).to_contain_text("meanwhile")
        assert stored(loose_photos) == given

        table.write_bytes(old + b'"open quote')
        expect(page.locator("#file-fault")).to_contain_text("opens a quote")
        page.keyboard.press("1")
        added = next(x.name for x in loose_photos.glob("*.png") if x.name not in given)
        table.write_bytes(old + f"{added},by hand\n".encode())
        expect(page.locator("#overwritten")).to_contain_text("1 label")
        page.get_by_role("button", name="Restore mine").press("Enter")
        expect(page.locator("#overwritten")).to_be_hidden()
        assert stored(loose_photos) == given | {added: "by hand"}

        page.set_viewport_size({"width": 320, "height": 600})
        page.keyboard.press("e")
        page.get_by_label("Rename by hand").fill("été")
        press(page, "Enter", "Saved: by hand merged into été")
        assert stored(loose_photos) == given | {added: "été"}
        page.keyboard.press("Escape")
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        press(page, "u", "Undone")
        assert stored(loose_photos)[added] == "by hand"
