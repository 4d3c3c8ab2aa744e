"""Which frame counts as a block's call site: the user's own line, or failing that a library's, but not CuPy's."""

import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from cupool._native import lib, text
from cupool._util.sites import site_name

own_packages: list[str] = []
"""Packages that count as the user's code even where they are installed. Set before the first recording."""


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
    hidden = [f"{Path(__file__).parents[1]}/", *_folders("cupy"), *_folders("cupyx"), "<frozen "]
    libraries = ["/site-packages/", "/dist-packages/", f"{sysconfig.get_path('stdlib')}/"]
    return [
        *((part, lib.CP_FRAME_HIDDEN) for part in hidden),
        *((part, lib.CP_FRAME_USER) for package in own_packages for part in _folders(package)),
        *((part, lib.CP_FRAME_LIBRARY) for part in libraries),
    ]


@functools.cache
def prepare() -> None:
    for part, rank in _rules():
        lib.cp_sites_add_rule(os.fsencode(part), rank)


def name(site: int) -> str:
    return text(lib.cp_site_name(site))


def current() -> str:
    """The site that an allocation made now would get."""

    def rank(frame: FrameType) -> int:
        return next((rank for part, rank in _rules() if part in frame.f_code.co_filename), int(lib.CP_FRAME_USER))

    frames = [sys._getframe()]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    best = max(frames[1:], key=rank)
    frames.clear()  # or this frame's own entry would keep every caller's arrays alive until a collection
    return site_name(best.f_code.co_filename, best.f_lineno, best.f_code.co_name)
