"""How long `cupool report` takes beside `pandas.read_csv`, and how its time, memory and page grow with the trace.

python bench/reading.py [--events 1000000 10000000] [--repeats 3]
"""

import argparse
import compileall
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import cupool

LIVE_BLOCKS = 10_000
SITES = 200

# Each prints its own CPU seconds, after its imports.
PANDAS = "import pandas; start = time.process_time(); pandas.read_csv(sys.argv[1])"
CUPOOL = "from cupool.trace import Report; start = time.process_time(); Report(sys.argv[1], folder='')"


def write_trace(path, events, sites, leak):
    """Random sizes and lifetimes, and no address used twice. Returns the true peak."""
    rng = np.random.default_rng(0)
    live, total, peak, stacks = {}, 0, 0, set()
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        file.write(
            "Thread,Time,Action,Pointer,Size,Stream" + (",Device,Held,Site,Host,Stack,Frames\n" if sites else "\n")
        )
        for start in range(0, events, 100_000):
            count = min(100_000, events - start)
            slots, sizes = rng.integers(2 * LIVE_BLOCKS, size=count).tolist(), (2 ** rng.uniform(8, 26, count)).tolist()
            for event, slot, size in zip(range(start, start + count), slots, sizes, strict=True):
                if slot in live:
                    action, site, (pointer, size) = "free", ",0,,", live.pop(slot)
                    total -= size
                else:
                    action, pointer, size = "allocate", (127 << 40) + 512 * event, int(size)
                    stack = slot % SITES + 1
                    name = f"/home/user/project/model.py:{stack} (forward)"
                    site = f"{name},0,{stack},{'' if stack in stacks else f'0|{name}'}"
                    stacks.add(stack)
                    if not leak:
                        live[slot] = pointer, size
                    total += size
                    peak = max(peak, total)
                clock = f"10:00:{event // 10**6 % 60:02}.{event % 10**6:06}"
                extra = f",0,{peak},{site}" if sites else ""
                file.write(f"4242,{clock},{action},{pointer:#x},{size},{slot % 4:#x}{extra}\n")
    return peak


def run(*arguments):
    """Returns the output, wall seconds, CPU seconds and peak resident bytes of a Python process."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}")
    return output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10


def seconds(code, path, repeats):
    """CPU seconds of the call, and of its whole process."""
    program = f"import sys, time; {code}; print(time.process_time() - start)"
    runs = [run("-c", program, path) for _ in range(repeats)]
    return min(float(each[0]) for each in runs), min(each[2] for each in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(Path(cupool.__file__).parent, quiet=1)  # as pip has done for pandas
    print("Times are CPU seconds, the least of the repeats. Ratios are to pandas.read_csv on the same file.")
    for events in options.events:
        for name, sites, leak in (("rmm.csv", False, False), ("stacks.csv.gz", True, False), ("leak.csv", False, True)):
            with tempfile.TemporaryDirectory() as folder:
                path, page = Path(folder, name), Path(folder, "page.html")
                peak = write_trace(path, events, sites, leak)
                runs = [run("-m", "cupool", "report", "--json", path) for _ in range(options.repeats)]
                command = min(each[2] for each in runs)
                output, _, _, memory = run("-m", "cupool", "report", "--json", path, "--html", page)
                if json.loads(output)["peak_live_bytes"] != peak or f'"bytes":{peak}}}' not in page.read_text():
                    sys.exit("the report does not show the true peak")
                line = f"{events:>11,} {name:13} command {command:5.2f} s, {memory >> 20:4} MiB"
                line += f", page {page.stat().st_size / 1e6:.1f} MB"
                if events <= 2_000_000:
                    ours, _ = seconds(CUPOOL, path, options.repeats)
                    theirs, process = seconds(PANDAS, path, options.repeats)
                    line += f"; read_csv {theirs:.2f} s; ratio {ours / theirs:.2f} without start-up on either side"
                    line += f", {command / process:.2f} with it on both, {command / theirs:.2f} with it on ours alone"
                print(line, flush=True)


if __name__ == "__main__":
    main()
