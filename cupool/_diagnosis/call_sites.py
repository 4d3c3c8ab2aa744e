"""The stacks and call sites of live blocks.

A block's `site` is the number of its whole stack. Its call site is the innermost frame of the user's own code, or
failing that of a library other than CuPy.
"""

import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from cupool._native import lib, text
from cupool._util.sites import site_name

# Both are set before the first recording.
own_packages: list[str] = []
"""Packages that count as the user's code even where they are installed."""
launchers: list[str] = []
"""Scripts that only call the program's `main`, and so do not count as the user's code."""


def _folders(package: str) -> Iterator[str]:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return
    if spec and spec.submodule_search_locations:
        yield f"{next(iter(spec.submodule_search_locations))}/"
    elif spec and spec.origin:
        yield spec.origin


@functools.cache
def _rules() -> list[tuple[str, int]]:
    """The first whose text is in the file name gives the rank."""
    omitted = [f"{Path(__file__).parents[1]}/", "<frozen "]
    libraries = ["/site-packages/", "/dist-packages/", f"{sysconfig.get_path('stdlib')}/"]
    generated = ["/torchinductor_", "/torch_compile_cache/", "<eval_with_key>"]
    return [
        *((part, lib.CP_FRAME_OMITTED) for part in omitted),
        *((part, lib.CP_FRAME_CUPY) for package in ("cupy", "cupyx") for part in _folders(package)),
        *((part, lib.CP_FRAME_USER) for package in own_packages for part in _folders(package)),
        *((part, lib.CP_FRAME_LIBRARY) for part in (*launchers, *libraries, *generated)),
    ]


@functools.cache
def prepare() -> None:
    for part, rank in _rules():
        lib.cp_sites_add_rule(os.fsencode(part), rank)


def keep() -> None:
    """Give every new block a stack, even with no recording, until a matching call of `release`."""
    prepare()
    lib.cp_keep_stacks(True)


def release() -> None:
    lib.cp_keep_stacks(False)


def name(site: int) -> str:
    """The call site. Stacks that reach one line from different callers share it."""
    return text(lib.cp_site_name(site))


def _frames(site: int) -> Iterator[tuple[str, int]]:
    """Each frame's name and rank, the innermost first."""
    while site:
        frame = lib.cp_innermost_frame(site)
        site = frame.caller
        if frame.name[0] != b"\0":
            yield text(frame.name), frame.rank


def stack(site: int) -> tuple[str, ...]:
    """Every frame, the outermost first."""
    return tuple(frame for frame, _ in _frames(site))[::-1]


def callers(site: int) -> tuple[str, ...]:
    """The frames of the user's own code that led to the call site, the innermost first."""
    return tuple(frame for frame, rank in _frames(site) if rank == lib.CP_FRAME_USER)[1:]


def passes(site: int) -> int:
    """About how often the stack's line has run while stacks were kept. It may be a few short."""
    return int(lib.cp_site_passes(site))


def _rank(filename: str) -> int:
    return next((rank for part, rank in _rules() if part in filename), int(lib.CP_FRAME_USER))


def is_users(filename: str) -> bool:
    return _rank(filename) == int(lib.CP_FRAME_USER)


def current() -> str:
    """The site that an allocation made now would get."""
    frames = [sys._getframe()]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    best = max(frames[1:], key=lambda frame: _rank(frame.f_code.co_filename))
    frames.clear()  # the list holds this frame, and that cycle would keep the callers' arrays alive
    return site_name(best.f_code.co_filename, best.f_lineno, best.f_code.co_name)
