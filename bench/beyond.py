"""What moving live memory buys: the fit with compaction, and each trace on a device too small for it. On the simulator.

python bench/beyond.py [TRACE...] [--json]

The small device has half of the trace's live peak, and the host may take the whole peak.
"""

import argparse
import contextlib
import json
import statistics
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cupool
from cupool.cli._bench import _compare, _contenders, _machine, _measure, _run, _script
from cupool.cli._bench._programs import PROGRAMS

TRACES = sorted(Path(__file__).with_name("traces").glob("*.csv.gz"))


def counters_after(script: _script.Script, capacity: int, **options: Any) -> dict[str, int]:
    """The pool's own account of one pass on a device of that size."""
    counted: dict[str, int] = {}

    @contextlib.contextmanager
    def open_pool(limit: int) -> Iterator[_contenders.OpenPool]:
        pool = cupool.MemoryPool(**options)
        try:
            yield _contenders.OpenPool(pool.malloc)
            counters = pool._counters()
            counted.update(copied=counters.copied_bytes, overflowed=counters.overflowed_bytes)
        finally:
            pool.free_all_blocks()

    contender = _contenders.Contender(_contenders.CUPOOL, open_pool)
    if not _measure.completes(_machine.Simulator(), script, contender, capacity):
        raise cupool.CupoolError(f"{script.name} does not complete on {capacity:,} bytes with {options}")
    return counted


def trace_row(path: Path) -> dict[str, Any]:
    script = _script.load(path)
    live = script.trace.peak_live_bytes
    allocated = int(script.trace.size[script.trace.is_allocation].sum())
    fit = _measure.measure(_machine.Simulator(), script, _contenders.cupool(compact="always"), passes=1).fit_bytes
    if fit is None:
        raise cupool.CupoolError(f"{script.name} does not complete on any device")
    compacted = counters_after(script, fit, compact="always")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*overflow")
        halved = counters_after(script, live // 2, compact="never", overflow=live)
    return {
        "name": script.name,
        "fit": fit / live,
        "copied": compacted["copied"] / live,
        "on_host": halved["overflowed"] / allocated,
    }


def program_row(name: str) -> dict[str, Any]:
    """Its smallest device with compaction, over that on CuPy's pool."""
    fits = []
    for contender in _contenders.cupool(compact="always"), *_contenders.rivals(on_gpu=False):
        roomy = _compare.run(PROGRAMS[name], contender)
        if roomy is None:
            raise cupool.CupoolError(f"{name} does not complete on {contender.name}")
        fits.append(_compare.smallest_device(PROGRAMS[name], contender, roomy))
    return {"name": name, "fit_vs_cupy": fits[0] / fits[1]}


def measure(paths: Sequence[Path] = TRACES) -> dict[str, Any]:
    _machine.Simulator()
    with _run.quick_collections():
        return {"traces": list(map(trace_row, paths)), "programs": list(map(program_row, PROGRAMS))}


def table(result: dict[str, Any]) -> Iterator[str]:
    yield "| | mean | worst |"
    yield "|---|--:|--:|"
    for title, rows, key, mean, style in [
        ("Traces: fit with compaction", "traces", "fit", statistics.geometric_mean, ".3f"),
        ("Bytes copied on that device ÷ live", "traces", "copied", statistics.mean, ".3f"),
        ("Programs: fit with compaction ÷ CuPy's", "programs", "fit_vs_cupy", statistics.geometric_mean, ".3f"),
        ("Traces with overflow: allocated bytes on the host", "traces", "on_host", statistics.mean, ".0%"),
    ]:
        values = [row[key] for row in result[rows]]
        yield f"| {title} | {mean(values):{style}} | {max(values):{style}} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path, default=TRACES, metavar="TRACE")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    result = measure(given.traces)
    print(json.dumps(result, indent=2) if given.json else "\n".join(table(result)))


if __name__ == "__main__":
    try:
        main()
    except cupool.CupoolError as error:
        sys.exit(f"Error: {error}")
