"""The entry point: `python -m bench NAME` in the repository's root, or `python PATH/bench NAME` anywhere.

Each NAME is a module with a function `main(parser)`, which adds its options and returns the exit status.
"""

import argparse
import importlib
import sys
from pathlib import Path

COMMANDS = {
    "loops": ("memory.loops", "the first and the eighth pass of each trace, on a roomy and a nearly full GPU"),
    "streams": ("memory.streams", "the memory that a job with four streams takes"),
    "bounds": ("memory.bounds", "nine ordinary programs, against cupool's three bounds"),
    "rivals": ("memory.rivals", "cupool beside the allocators of PyTorch and RMM"),
    "search": ("search.command", "generated programs that break a bound"),
    "speed": ("timing.speed", "a warm allocation and its free"),
    "scaling": ("timing.scaling", "an allocation among many busy streams, and a trim among many blocks"),
    "job": ("timing.job", "the time of a whole job, on a GPU"),
    "overflow": ("timing.overflow", "overflow beside managed memory, on a GPU"),
    "plans": ("planner.plans", "the size of static plans"),
    "planned": ("planner.functions", "four loops, with and without @planned"),
    "pages": ("pages.command", "the tables and the plot of the README and of docs/benchmarks.md"),
    "record": ("memory.record", "record a program's dry run as a trace, with its waits"),
    "gpu-check": ("gpu.check", "everything that needs a GPU, in one report"),
    "gpu-bundle": ("gpu.bundle", "pack that check for a machine with no network"),
}
_FORMAT = argparse.RawDescriptionHelpFormatter


def main() -> int | str | None:
    listing = "\n".join(f"  {name:12}{summary}" for name, (_, summary) in COMMANDS.items())
    usage = "%(prog)s NAME [OPTION]..."
    chooser = argparse.ArgumentParser("python -m bench", usage, f"measurements:\n{listing}", formatter_class=_FORMAT)
    chooser.add_argument("name", choices=COMMANDS, metavar="NAME", help="each one has a --help of its own")
    name = chooser.parse_args(sys.argv[1:2] or ["--help"]).name
    del sys.argv[1]

    path = COMMANDS[name][0]
    expected: tuple[type[Exception], ...] = ()
    if not path.startswith("gpu."):
        expected = (importlib.import_module("cupool").CupoolError, MemoryError, OSError)
    module = importlib.import_module(f"bench.{path}")
    parser = argparse.ArgumentParser(f"{chooser.prog} {name}", description=module.__doc__, formatter_class=_FORMAT)
    try:
        status: int | None = module.main(parser)
    except expected as error:
        return f"Error: {error}"
    return status


if __name__ == "__main__":
    if not __package__:
        sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(main())
