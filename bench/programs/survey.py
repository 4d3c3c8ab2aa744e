"""Which of 17 programs reach their end in a dry run: seven of CuPy's examples, and the ten in this folder."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from cupool._util.sizes import format_bytes

HERE = Path(__file__).parent
DRIVERS = sorted(path for path in HERE.glob("*_*.py"))
# Each with the arguments that make it small enough to compute, where it checks a computed value.
EXAMPLES = {
    "kmeans/kmeans.py": "",
    "gmm/gmm.py": "--num 2000",
    "cg/cg.py": "",
    "finance/monte_carlo.py": "",
    "finance/black_scholes.py": "--n-options 10000",
    "gemm/sgemm.py": "--m 96 --n 96 --k 96",
    "stream/map_reduce.py": "",
}


def run(*arguments):
    """Whether it reached its end, and what to say of it."""
    command = [sys.executable, "-m", "cupool", "run", "--simulate", "80GiB", "--json", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "Error" in line or "stops here" in line]
        return False, f"stopped: {(errors or [f'exit status {result.returncode}'])[-1][:150]}"
    found = json.loads(result.stdout.splitlines()[-1])
    peak = format_bytes(found["peak_held_bytes"] + found["other_bytes"])
    return True, f"ended, held {peak}, verdict {found['verdict']}, fits on its path: {found['fits_on_this_path']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path, help="the folder examples/ of CuPy's source")
    examples = parser.parse_args().examples
    programs = {examples / name: small for name, small in EXAMPLES.items()} | dict.fromkeys(DRIVERS, "")
    programs[HERE / "cucim_segment.py"] = "30"
    count = 0
    for program, small in programs.items():
        ended, text = run(program)
        if not ended and small:
            first = text
            ended, text = run("--compute", program, *small.split())
            text = f"{first}; with --compute and {small}: {text}"
        count += ended
        print(f"{program.stem:16} {text}", flush=True)
    print(f"{count} of {len(programs)} reached their end")


if __name__ == "__main__":
    main()
