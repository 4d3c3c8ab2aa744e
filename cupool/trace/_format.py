"""cupool's trace format: RMM's six columns, then four more, which readers that go by name ignore.

The last column's name gives the version, and whether the recording was closed. Its cells are empty, except in the
rows that list the blocks alive when the recording began.
"""

import re

VERSION = 1
RMM_TITLES = ("Thread", "Time", "Action", "Pointer", "Size", "Stream")
TITLES = (*RMM_TITLES, "Device", "Held", "Site")
MARKER = re.compile(r"cupool[ _]?v(\d{1,9})[ _]?(open|done)?")
EARLIER_MARK = "earlier"
EARLIER_SITE = "(allocated before the recording)"
UNKNOWN_SITE = "(no call site)"


def header(closed: bool) -> bytes:
    """Both have the same length, so that closing a recording rewrites the line in place."""
    state = "done" if closed else "open"
    return f"{','.join(TITLES)},cupool_v{VERSION}_{state}\n".encode()


def site_name(filename: str, line: int, function: str) -> str:
    return f"{filename}:{line} ({function})"


def split_site(site: str) -> tuple[str, int, str]:
    """The file, line and function. Text of another shape counts as a file name."""
    match = re.fullmatch(r"(.*):(\d{1,9}) \((.*)\)", site, re.DOTALL) if len(site) < 8192 else None
    return (match[1], int(match[2]), match[3]) if match else (site, 0, "")
