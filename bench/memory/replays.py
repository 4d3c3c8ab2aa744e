"""The repository's traces, and replays of them on the simulator."""

import functools
from pathlib import Path
from typing import Any

import cupool
from cupool.cli._bench import _machine, _run
from cupool.cli._bench._run import Figures

FOLDER = Path(__file__).resolve().parents[1] / "traces"
PROGRAMS = tuple(sorted(FOLDER.glob("programs/*.csv.gz")))
OTHERS = tuple(sorted(FOLDER.glob("*.csv.gz")))
FOUR_STREAMS = FOLDER / "streams" / "cupy_tiles_4streams.csv.gz"
POOLS = {"CuPy": "CuPy's pool", "cupool": "cupool"}
"""Each pool's title, by its name in the results."""


@functools.cache
def replay(path: Path, **options: Any) -> Figures:
    """The trace's entry in the JSON of `cupool bench`. A replay that several tables need is made once."""
    settings = _run.Settings(**{"costs": "typical", **options})
    results = _run.run([path], settings, _machine.Simulator(settings.busy, settings.costs))
    trace: Figures = results.as_json()["traces"][0]
    for pool, figures in trace["pools"].items():
        if figures["problem"]:
            raise cupool.CupoolError(f"{trace['name']} on {pool}: {figures['problem']}")
    return trace
