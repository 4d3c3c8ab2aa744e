"""Short names for places in the user's code, for text that a person reads at once."""

import contextlib
import itertools
import sys
import sysconfig
from pathlib import Path, PurePath
from typing import Any

from cupool._util.sites import site_name, split_site
from cupool._util.text import printable

_MOST_CALLERS = 2
_LAUNCHERS = f"{sysconfig.get_path('scripts')}/"  # such as pytest's
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"


def ipython_shell() -> Any:
    """The running IPython, or None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def short_file(file: str) -> str:
    """A notebook's cell becomes "In[3]", and a path starts from its package or from the working folder."""
    shell = ipython_shell()
    cell = shell.compile.format_code_name(file) if shell else None
    if cell:
        return str(cell[1])
    if "-packages/" in file:
        return file.rpartition("-packages/")[2]
    with contextlib.suppress(ValueError, OSError):  # it is elsewhere, or the working folder is gone
        return str(PurePath(file).relative_to(Path.cwd()))
    return file.removeprefix(_STANDARD_LIBRARY)


def is_launcher(file: str) -> bool:
    """Whether it is a console script, whose only line starts the real program."""
    return file.startswith(_LAUNCHERS)


def short_site(site: str) -> str:
    file, line, function = split_site(site)
    return printable(site_name(short_file(file), line, function) if function else site, 200)


def origin(site: str, callers: tuple[str, ...]) -> str:
    """Such as "job.py:5 (smooth), called from job.py:16 (<module>)"."""
    frames = [site]
    for callee, caller in itertools.pairwise([site, *callers]):
        if len(frames) > _MOST_CALLERS or callee.endswith("(<module>)"):  # only an import or a cell magic calls that
            break
        # A comprehension has a frame of its own, on the line that calls it.
        if not is_launcher(caller) and split_site(caller)[:2] != split_site(callee)[:2]:
            frames.append(caller)
    first, *others = map(short_site, frames)
    return f"{first}, called from {', from '.join(others)}" if others else first
