"""The report page, in headless Chromium with the network off."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from cupool.trace import Job, Report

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
    page.set_default_timeout(180_000)  # loading Plotly is slow on a busy machine
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))

    def show(text, name="job.csv", **options):
        (tmp_path / name).write_text(text, "utf-8")
        (tmp_path / "page.html").write_bytes(Report(tmp_path / name, folder="/home/user", page=True).page(**options))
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
    live = [1, 1.5, 1.5, 0.5]
    assert page.evaluate("timeline.data.map(trace => trace.y)") == [[0, 0.5, 0.5, 0.5], live, live, [2, 2, 2, 2], [1.5]]
    assert page.locator("#timeline .legendtext").all_text_contents()[:2] == ["a.py:2 (f)", HOSTILE.removeprefix("</")]
    assert page.locator("#peak .flames button").nth(1).get_attribute("title").startswith(HOSTILE)
    assert page.locator("#peak-host").count() == 0
    assert page.locator("#sizes .point").count() == 4

    box = page.locator("#timeline .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 0.25 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 100, steps=4)
    page.mouse.up()
    page.wait_for_function("() => timeline.layout.xaxis.range[0] > 0.5 && timeline.layout.xaxis.range[1] < 2.5")
    page.check("[value=event]")
    assert page.evaluate("timeline.data[0].x") == [1, 2, 3, 4]


def test_flame_graphs_split_a_line_by_its_callers(show):
    page = show(Path(__file__).with_name("sample_v2.csv").read_text("utf-8"))

    def boxes(section):
        """Each box's first line, its row, and its share of the width."""
        return page.locator(f"#{section} .flames button").evaluate_all(
            """boxes => boxes.map(box => [box.firstChild.textContent, box.offsetTop / 38,
                                          Math.round(100 * box.offsetWidth / box.parentNode.offsetWidth)])"""
        )

    assert boxes("peak") == [
        ["14.00 MiB All blocks", 0, 100],
        ["10.00 MiB job.py:9 (<module>)", 1, 71],
        ["8.00 MiB job.py:4 (main)", 2, 57],
        ["8.00 MiB a,é.py:7 (smooth)", 3, 57],
        ["2.00 MiB job.py:5 (main)", 2, 14],
        ["2.00 MiB a,é.py:7 (smooth)", 3, 14],
        ["4.00 MiB (no call site)", 1, 29],
    ]
    assert page.inner_text("#peak .flames button:has-text('job.py:4') code") == 'cache[i] = smooth(x | y)[0] # "a"'
    assert page.inner_text("#peak td code") == "return cupy.ones(n)"
    page.click("#peak .flames button:has-text('job.py:5')")
    assert boxes("peak")[2:] == [["2.00 MiB job.py:5 (main)", 2, 100], ["2.00 MiB a,é.py:7 (smooth)", 3, 100]]
    page.check("#end .libraries input")
    assert boxes("end")[-1] == ["1.00 MiB basic.py:185 (ones)", 4, 11]
    assert page.inner_text("#peak-host b") == "2.00 MiB"
    assert page.evaluate("timeline.data.find(trace => trace.name == 'In host memory').y") == [0, 0, 2, 2, 2, 0, 0]


def test_a_spike_of_one_event_survives_thinning(show, tmp_path):
    sizes = [2**30 if step == 61_234 else 1000 + step % 999 for step in range(100_000)]
    rows = (f"allocate,1,{size},0,a.py:1 (f)\nfree,1,{size},0,\n" for size in sizes)
    page = show("Action,Pointer,Size,Stream,Site\n" + "".join(rows))
    assert page.evaluate("timeline.data.map(trace => trace.y.reduce((a, b) => Math.max(a, b)))") == [1, 1]
    assert page.text_content("#timeline .annotation-text") == "Peak 1.00 GiB"
    assert page.is_hidden("#axis")
    assert (tmp_path / "page.html").stat().st_size < 10**7

    in_view = "timeline.data.map(trace => trace.x.filter(x => x > 1000 && x < 2000).length)"
    band, line = page.evaluate(in_view)
    assert band < line
    page.evaluate("void Plotly.relayout(timeline, {'xaxis.range': [1000, 2000]})")
    page.wait_for_function(f"() => {in_view}.every(count => count === {line})")


def test_a_dry_run_opens_on_the_event_axis_with_the_capacity_and_both_needs(show):
    job = Job(is_dry_run=True, capacity_bytes=4 << 30, peak_held_bytes=3 << 30, needs=("2.5 GiB", "2 GiB"))
    rows = f"0,allocate,0x1,{2**30},0,{2**30},a.py:1 (f)\n9,allocate,0x2,{2**30},0,{2**31},a.py:2 (f)\n"
    page = show(HEADER + rows, notes=["Fits.\n<i>Perhaps.</i>"], job=job)
    assert page.is_checked("[value=event]")
    lines = dict(page.evaluate("timeline.data.map(trace => [trace.name, [trace.x, trace.y]])"))
    assert (lines["Live"], lines["GPU capacity, 4.00 GiB"]) == ([[1, 2, 3], [1, 2, 2]], [[1, 3], [4, 4]])
    cards = [page.inner_text(f"#{name} b") for name in ("peak-held", "needs-cupy", "needs-cupool")]
    assert (cards, page.inner_text(".note")) == (["3.00 GiB", "2.5 GiB", "2 GiB"], "Fits.\n<i>Perhaps.</i>")


def test_a_trace_with_no_events(show):
    assert show(HEADER).inner_text("#peak-live b") == "0 B"
