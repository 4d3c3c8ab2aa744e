"""The scripts behind the published figures still run. No time is asserted."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from cupool.cli._bench._programs import PROGRAMS

BENCH = Path(__file__).parents[2] / "bench"
pytestmark = pytest.mark.usefixtures("sim")


def test_speed_times_hits_that_make_no_memory_call():
    cases = ["--case=streams_1k", "--case=mixed_10k"]
    command = [sys.executable, BENCH / "speed.py", "--simulate", "--json", "--rounds=1", "--pairs=1000", *cases]
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["cases"]
    assert [row["case"] for row in rows] == ["mixed_10k", "streams_1", "streams_1k"]
    for row in rows[1:]:
        assert row["times_as_fast"] == row["nanoseconds"]["CuPy"] / row["nanoseconds"]["cupool"]
        assert all(counts and not any("Mem" in name for name in counts) for counts in row["driver_calls"].values())


def test_every_table_is_made_and_has_a_place_in_its_page(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    script = importlib.import_module("tables")
    for name in set(PROGRAMS) - {"one_array"}:
        monkeypatch.delitem(PROGRAMS, name)
    traces = [BENCH / "traces" / "torch_unet_infer_varsize.csv.gz"]
    libraries = [BENCH / "traces" / "programs" / "scipy_ndimage.csv.gz"]
    tables = script.Tables(traces, libraries, BENCH / "rivals" / "results.csv")
    made = {}
    for name in tables.NAMES:
        made[name] = "placeholder" if name in ("speed", "misses") else "\n".join(getattr(tables, name)())
        page = script.with_table(script.page_of(name).read_text(encoding="utf-8"), name, made[name])
        assert f"<!-- {name} -->\n\n{made[name]}\n\n<!-- end -->" in page
    assert "| PyTorch | 1.392 (1.392) | 1.124 (1.124) | 21 |" in made["memory"]
    assert "| finish every 400 events | cupool |" in made["streams"]
    assert "| Worst of 3 for memory: `one_array` | 1.00 (1.00) | 1.00 (1.00) |" in made["headline"]


def test_misses_times_requests_that_go_to_the_driver(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    script = importlib.import_module("misses")
    rows = script.measure(scale=10, rounds=1)
    assert all(min(row["driver_calls"]) >= 1 for row in rows)
    assert len(list(script.table(rows))) == 2 + len(script.CASES)
