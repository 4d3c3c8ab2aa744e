"""Finds the C files of a folder that depend on each other, from the symbols of their object files."""

import graphlib
import itertools
import os
import subprocess
import sysconfig
from pathlib import Path

CSRC = Path(__file__).parents[1] / "csrc"


def symbols(path, which):
    listing = subprocess.run(["nm", "-P", "-g", which, path], capture_output=True, text=True, check=True).stdout
    return {line.split()[0] for line in listing.splitlines()}


def dependencies(sources, scratch):
    """For each file's name, the other files whose functions or variables it uses, each with those symbols."""
    objects = {source: scratch / f"{source.parent.name}-{source.stem}.o" for source in sources}
    compiler = [os.environ.get("CC", "cc"), "-c", "-D_GNU_SOURCE", f"-I{CSRC}", f"-I{sysconfig.get_path('include')}"]
    for source, path in objects.items():
        subprocess.run([*compiler, source, "-o", path], check=True)
    names = {source: f"{source.parent.name}/{source.name}" for source in sources}
    owners = {symbol: names[source] for source, path in objects.items() for symbol in symbols(path, "--defined-only")}
    uses = {name: {} for name in names.values()}
    for source, path in objects.items():
        for symbol in sorted(symbols(path, "--undefined-only") & owners.keys()):
            uses[names[source]].setdefault(owners[symbol], []).append(symbol)
    return uses


def find_cycle(uses):
    """One line for each step of a cycle of any length, or no lines."""
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        files = error.args[1][::-1]
        return [f"{a} uses {b}: {', '.join(uses[a][b])}" for a, b in itertools.pairwise(files)]
    return []
