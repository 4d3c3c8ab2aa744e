"""The report page, in headless Chromium with the network off."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from cupool.trace._readers._read import open_log
from cupool.trace._report._page import render
from cupool.trace._report._summarise import summarise

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")

HEADER = "Time,Action,Pointer,Size,Stream,Held,Site\n"
HOSTILE = "</script><img src=x onerror=alert(1)>$script.py:1 (<module>)"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    context = browser.new_context(offline=True)
    page = context.new_page()
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))

    def show(text, name="job.csv"):
        (tmp_path / name).write_text(text)
        (tmp_path / "page.html").write_text(render(summarise(open_log(tmp_path / name))), "utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_selector("#sizes .main-svg")
        return page

    yield show
    context.close()
    assert faults == []


def test_the_page_shows_the_trace_and_zooms(show):
    page = show(
        HEADER + f"0,allocate,0x1,{2**30},0x7,{2**31},{HOSTILE}\n1,allocate,0x2,{2**29},0,{2**31},a.py:2 (f)\n"
        f"2,allocate failure,0,{2**40},0,{2**31},\n4,free,0x1,{2**30},0x7,{2**31},\n",
        name="<i>job.csv",
    )
    assert page.inner_text("h1").endswith("<i>job.csv")
    assert (page.inner_text("#peak-live b"), page.inner_text("#peak-held b")) == ("1.50 GiB", "2.00 GiB")
    assert page.inner_text("#peak td:nth-child(4)") == HOSTILE
    assert page.locator("img, i").count() == 0
    assert page.inner_text("#end td:nth-child(4)") == "a.py:2 (f)"
    assert page.inner_text("#streams td") == "0x7"
    assert page.evaluate("timeline.data.map(trace => trace.y)") == [[1, 1.5, 1.5, 0.5], [2, 2, 2, 2], [1.5]]
    assert page.locator("#sizes .point").count() == 4

    box = page.locator("#timeline .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 0.25 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 100, steps=4)
    page.mouse.up()
    page.wait_for_function("() => timeline.layout.xaxis.range[0] > 0.5 && timeline.layout.xaxis.range[1] < 2.5")
    page.check("[value=event]")
    assert page.evaluate("timeline.data[0].x") == [1, 2, 3, 4]


def test_a_spike_of_one_event_survives_thinning(show, tmp_path):
    sizes = [2**30 if step == 61_234 else 1000 + step % 999 for step in range(100_000)]
    page = show("Action,Pointer,Size,Stream\n" + "".join(f"allocate,1,{size},0\nfree,1,{size},0\n" for size in sizes))
    assert page.evaluate("timeline.data[0].y.reduce((a, b) => Math.max(a, b))") == 1
    assert page.text_content("#timeline .annotation-text") == "Peak 1.00 GiB"
    assert page.is_hidden("#axis")
    assert (tmp_path / "page.html").stat().st_size < 10**7


def test_a_trace_with_no_events(show):
    assert show(HEADER).inner_text("#peak-live b") == "0 B"
