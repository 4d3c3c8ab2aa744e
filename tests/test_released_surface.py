"""A program written against release 0.1.0 keeps working. tests/surface.py made the listing from that release."""

import ctypes
import json
import re
from pathlib import Path

import pytest
from support import run_python

import cupool

RELEASED = json.loads(Path(__file__).with_name("surface_0.1.0.json").read_text())
POSITIONAL, VARIADIC = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"), ("VAR_POSITIONAL", "VAR_KEYWORD")


def breaks(old, new):
    """Why a call that suited the `old` parameters may not suit the `new`."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = now.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in POSITIONAL and new_position != position):
            yield f"{name} has moved"
        if default not in ("required", new_default):
            yield f"the default of {name} has changed"
    for name, (_, kind, default) in now.items():
        if default == "required" and kind not in VARIADIC:
            yield f"{name} is new and required"


def test_every_name_argument_and_flag_is_still_there():
    for library in ("distributed", "numba_cuda"):
        pytest.importorskip(library)
    current = json.loads(run_python("import json, surface; print(json.dumps(surface.listing()))").stdout)
    assert [name for name in RELEASED if name not in current] == []
    callables = {name: old for name, old in RELEASED.items() if old is not None and current[name] is not None}
    assert [f"{name}: {why}" for name, old in callables.items() for why in breaks(old, current[name])] == []


def test_every_c_function_is_still_exported():
    names = re.findall(r"C: .*\b(cupool_\w+)\(", "\n".join(RELEASED))
    library = ctypes.CDLL(cupool.library_path())
    assert len(names) == 13
    assert [name for name in names if not hasattr(library, name)] == []


@pytest.mark.parametrize(
    ("new", "why"),
    [
        ([["size", "POSITIONAL_OR_KEYWORD", "1"], ["more", "KEYWORD_ONLY", "None"]], []),
        ([], ["size is gone"]),
        ([["size", "KEYWORD_ONLY", "1"]], ["size has moved"]),
        ([["size", "POSITIONAL_OR_KEYWORD", "2"]], ["the default of size has changed"]),
        (
            [["more", "POSITIONAL_OR_KEYWORD", "required"], ["size", "POSITIONAL_OR_KEYWORD", "1"]],
            ["size has moved", "more is new and required"],
        ),
    ],
)
def test_each_kind_of_break_is_seen(new, why):
    assert list(breaks([["size", "POSITIONAL_OR_KEYWORD", "1"]], new)) == why
