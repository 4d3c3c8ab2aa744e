"""`cupool report`: its figures, against a plain replay of the same rows."""

import json
import pickle
import random
from collections import Counter

import pytest
from click.testing import CliRunner

from cupool.cli import main
from cupool.trace._readers import _source
from cupool.trace._readers._read import open_log, read
from cupool.trace._report import _bands, _export, _timeline
from cupool.trace._report._summarise import summarise

LOG = """Thread,Time,Action,Pointer,Size,Stream,Device,Held,Site,cupool_v1_done
1,10:00:00.000000,allocate,0x1000,100,0x0,0,4096,,earlier
1,10:00:00.000000,allocate,0x2000,3000,0x0,0,4096,a.py:1 (f),
1,10:00:01.000000,allocate,0x3000,5000,0x7,1,8192,a.py:2 (g),
1,10:00:02.000000,allocate failure,(nil),1048576,0x0,0,4096,a.py:3 (g),
1,10:00:03.000000,free,0x2000,3000,0x0,0,0,,
1,10:00:04.000000,allocate,0x2000,200,0x0,0,4096,'=cmd|\x1b[2J[red].py:4 (<b>),
"""


@pytest.fixture
def log(tmp_path):
    (tmp_path / "job.csv").write_text(LOG)
    return tmp_path / "job.csv"


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


def test_json(log):
    found = json.loads(report(log, "--json").stdout)
    expected = {
        "events": 5,
        "allocations": 3,
        "failures": 1,
        "peak_live_bytes": 8100,
        "peak_held_bytes": 12288,
        "peak_seconds": 1,
        "live_bytes_at_end": 5300,
        "blocks_at_end": 3,
        "warnings": [],
    }
    assert {name: found[name] for name in expected} == expected
    assert found["sites_at_peak"][:2] == [
        {"site": "a.py:2 (g)", "bytes": 5000, "blocks": 1},
        {"site": "a.py:1 (f)", "bytes": 3000, "blocks": 1},
    ]
    assert [(each["device"], each["peak_live_bytes"]) for each in found["devices"]] == [(0, 3100), (1, 5000)]
    assert found["streams"][1] == {"stream": "0x0", "allocations": 2, "frees": 1, "allocated_bytes": 3200}


def test_one_device(log):
    found = json.loads(report(log, "--json", "--device", 0).stdout)
    assert (found["events"], found["peak_live_bytes"], found["peak_held_bytes"]) == (4, 3100, 4096)
    assert "no events on device 5" in report(log, "--device", 5).stderr


def test_names_stay_text_in_the_terminal(log):
    text = report(log).stdout
    assert "7.91 KiB (8,100 bytes)" in text
    assert "=cmd|\\x1b[2J[red].py:4 (<b>)" in text
    assert "\x1b" not in text


def test_a_trace_with_no_events(tmp_path):
    (tmp_path / "none.csv").write_text(LOG.splitlines()[0] + "\n")
    result = report(tmp_path / "none.csv", "--json", "--html", tmp_path / "a.html", "--pytorch", tmp_path / "a.pickle")
    assert json.loads(result.stdout)["peak_live_bytes"] == 0


def test_warnings_stay_out_of_the_json(log):
    log.write_text(LOG.replace("_done", "_open"))
    result = report(log, "--json")
    assert "cut off" in json.loads(result.stdout)["warnings"][0]
    assert "cut off" in result.stderr


def test_errors_have_no_traceback(log):
    log.write_text(LOG.replace("5000", "5E+03"))
    result = report(log)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "job.csv, line 4: size '5E+03' was rounded" in result.stderr


def test_no_file_is_lost(log, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("mine")
    assert "--force" in report(log, "--html", page).stderr
    assert "different files" in report(log, "--html", log, "--force").stderr
    assert "No space left" in report(log, "--pytorch", "/dev/full").stderr
    assert (page.read_text(), log.read_text()) == ("mine", LOG)
    assert report(log, "--html", page, "--force").exit_code == 0
    assert "Alive at the peak" in page.read_text()


@pytest.mark.parametrize("seed", range(3))
def test_streamed_figures_match_a_plain_replay(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(_source, "PIECE_BYTES", 70_000)
    monkeypatch.setattr(_timeline, "MAX_POINTS", 500)
    monkeypatch.setattr(_bands, "_EVENTS_AT_ONCE", 7000)
    rng = random.Random(seed)
    earlier = {pointer: (rng.randrange(1, 1 << 30), "(allocated before the recording)") for pointer in range(1, 30)}
    live, rows, states = dict(earlier), [], [dict(earlier)]
    for event in range(25_000):
        pointer = rng.randrange(1, 30) if rng.random() < 0.002 else rng.randrange(30, 120)
        if pointer in live:
            rows.append(f"{event},free,{pointer:#x},{live.pop(pointer)[0]},0,")
        else:
            live[pointer] = size, site = rng.randrange(1, 1 << 30), f"a.py:{rng.randrange(80)} (f)"
            rows.append(f"{event},allocate,{pointer:#x},{size},0,{site}")
        states.append(dict(live))
    unseen = {pointer for pointer in earlier if live.get(pointer) == earlier[pointer]}
    states = [[block for pointer, block in state.items() if pointer not in unseen] for state in states]
    totals = [sum(size for size, _ in state) for state in states]
    (tmp_path / "long.csv").write_text("Time,Action,Pointer,Size,Stream,Site\n" + "\n".join(rows))

    summary = summarise(open_log(tmp_path / "long.csv"), bands=True)
    assert (summary.peak_live_bytes, summary.live_bytes_at_end) == (max(totals), totals[-1])
    at_peak = states[totals.index(max(totals))]
    for state, sites, largest in (
        (at_peak, summary.sites_at_peak, summary.largest_at_peak),
        (states[-1], summary.sites_at_end, summary.largest_at_end),
    ):
        expected = Counter()
        for size, site in state:
            expected[site] += size
        assert {use.site: use.bytes for use in sites} == expected
        assert [(block.bytes, block.site) for block in largest] == sorted(state, reverse=True)[:20]
    assert sum(each.bytes_at_peak for each in summary.sizes) == max(totals)
    timeline = summary.timeline
    assert len(timeline.live) < 520
    assert timeline.live.tolist() == [totals[event + 1] for event in timeline.event.tolist()]
    assert (timeline.live.min(), timeline.live.max()) == (min(totals), max(totals))
    assert len(summary.bands) == _bands.MAX_BANDS
    for band, levels in summary.bands.items():
        drawn = (states[event + 1] for event in timeline.event.tolist())
        assert levels.tolist() == [sum(size for size, site in state if site == band) for state in drawn]


def test_a_site_that_is_large_only_away_from_the_peak_gets_a_band(tmp_path):
    rows = ["allocate,0x1,90,0,early.py:1 (f)", "free,0x1,90,0,"]
    rows += [f"allocate,{line:#x},5,0,late.py:{line} (f)" for line in range(1, 30)]
    (tmp_path / "job.csv").write_text("Action,Pointer,Size,Stream,Site\n" + "\n".join(rows))
    assert summarise(open_log(tmp_path / "job.csv"), bands=True).bands["early.py:1 (f)"][:3].tolist() == [90, 0, 0]


def test_thinning_keeps_a_long_pause(tmp_path, monkeypatch):
    monkeypatch.setattr(_timeline, "MAX_POINTS", 100)
    rows = [f"{event + 3600 * (event > 777)},allocate,{event + 1:#x},1,0\n" for event in range(2000)]
    (tmp_path / "pause.csv").write_text("Time,Action,Pointer,Size,Stream\n" + "".join(rows))
    assert {777, 778} <= set(summarise(open_log(tmp_path / "pause.csv")).timeline.event.tolist())


def test_export_to_pytorch(log, tmp_path):
    assert report(log, "--pytorch", tmp_path / "out.pickle").exit_code == 0
    snapshot = pickle.loads((tmp_path / "out.pickle").read_bytes())
    assert [(each["device"], each["address"], each["total_size"]) for each in snapshot["segments"]] == [
        (0, 0x1000, 100),
        (0, 0x2000, 200),
        (1, 0x3000, 5000),
    ]
    actions = [entry["action"] for entry in snapshot["device_traces"][0] if "segment" not in entry["action"]]
    assert actions == ["alloc", "oom", "free_requested", "free_completed", "alloc"]
    assert snapshot["device_traces"][1][1]["frames"] == [{"filename": "a.py", "line": 2, "name": "g"}]
    assert read(tmp_path / "out.pickle").size.tolist() == read(log).size.tolist()


def test_export_gives_numbered_blocks_addresses_that_do_not_overlap(tmp_path):
    (tmp_path / "ids.csv").write_text("Action,Pointer,Size,Stream\nallocate,0x1,999,0\nallocate,0x2,999,0\n")
    report(tmp_path / "ids.csv", "--pytorch", tmp_path / "out.pickle")
    first, second = pickle.loads((tmp_path / "out.pickle").read_bytes())["segments"]
    assert first["address"] + 999 <= second["address"]


def test_too_long_an_export_is_refused(log, tmp_path, monkeypatch):
    monkeypatch.setattr(_export, "MAX_EXPORTED_EVENTS", 3)
    assert "limited to 3 events" in report(log, "--pytorch", tmp_path / "out.pickle").stderr
    assert not (tmp_path / "out.pickle").exists()
