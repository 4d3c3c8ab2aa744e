"""The line of code at a frame."""

import linecache
from pathlib import Path

from cupool._util.sites import split_site
from cupool.trace._stacks import Stacks

_MAX_SOURCE_BYTES = 8 << 20
_LONGEST = 200


def source_line(stacks: Stacks, frame: str) -> str:
    """As the trace has it. Failing that, as the file has it now, if it is on this machine."""
    if frame in stacks.code:
        return stacks.code[frame][:_LONGEST]
    filename, line, _ = split_site(frame)
    # Someone else's trace can name any file, and the page may be passed on.
    if not filename.endswith(".py"):
        return ""
    try:
        if not Path(filename).is_file() or Path(filename).stat().st_size > _MAX_SOURCE_BYTES:
            return ""
    except OSError:
        return ""
    return linecache.getline(filename, line).strip()[:_LONGEST]
