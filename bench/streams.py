"""Memory held when several streams share the work, as they fall further behind the host. On the simulator.

python bench/streams.py [TRACE] [--json]
"""

import argparse
import json
import sys
from pathlib import Path

import cupool
from cupool.cli._bench import _contenders, _machine, _measure, _run

TRACE = Path(__file__).with_name("traces") / "streams" / "cupy_tiles_4streams.csv.gz"
SMALL_DEVICE = 1.08
PACES = {
    "keep up": {},
    "finish every 400 events": {"busy": True, "catch_up": 400},
    "finish only when waited for": {"busy": True},
}


def measure(path=TRACE):
    """One row for each pace and pool. Bisection can miss a size that fails, so the small device is tried itself."""
    rows = []
    for pace, options in PACES.items():
        settings = _run.Settings(passes=1, **options)
        machine = _machine.Simulator(settings.busy)
        results = _run.run([path], settings, machine)
        script = results.traces[0][0]
        figures = results.as_json()["traces"][0]["pools"]
        small = int(SMALL_DEVICE * script.trace.peak_live_bytes)
        for pool in (_contenders.cupool(settings.backend, settings.slack), *_contenders.rivals(on_gpu=False)):
            if problem := figures[pool.name]["problem"]:
                raise cupool.CupoolError(f"{script.name} on {pool.name}: {problem}")
            kept = {name: figures[pool.name][name] for name in ("peak", "fit", "mappings", "waits")}
            completes = _measure.completes(machine, script, pool, small)
            rows.append({"streams": pace, "pool": pool.name, **kept, "completes_on_small_device": completes})
    return rows


def table(rows):
    yield f"| The streams | Pool | peak | fit | mappings | waits | runs on {SMALL_DEVICE} × live |"
    yield "|---|---|--:|--:|--:|--:|---|"
    for row in rows:
        waits = "-" if row["waits"] is None else f"{row['waits']:,}"
        completes = {True: "yes", False: "no", None: "-"}[row["completes_on_small_device"]]
        yield "| {streams} | {pool} | {peak:.3f} | {fit:.3f} | {mappings:,} | {} | {} |".format(waits, completes, **row)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", nargs="?", type=Path, default=TRACE)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    rows = measure(given.trace)
    print(json.dumps(rows, indent=2) if given.json else "\n".join(["On the simulator.", "", *table(rows)]))


if __name__ == "__main__":
    try:
        main()
    except cupool.CupoolError as error:
        sys.exit(f"Error: {error}")
