"""cupool's trace format: RMM's six columns, then seven more, which readers that go by name ignore.

The last column's name gives the version, and whether the recording was closed. Its cells are empty, except in the
rows that list the blocks alive when the recording began.
"""

import re

VERSION = 2
RMM_TITLES = ("Thread", "Time", "Action", "Pointer", "Size", "Stream")
VERSION_1_TITLES = (*RMM_TITLES, "Device", "Held", "Site")
TITLES = (*VERSION_1_TITLES, "Host", "Stack", "Frames")
MARKER = re.compile(r"cupool[ _]?v(\d{1,9})[ _]?(open|done)?")
MAX_DEPTH = 1024
OUTER_FRAMES = "(outer frames)"
EARLIER_MARK = "earlier"
EARLIER_SITE = "(allocated before the recording)"


def header(closed: bool) -> bytes:
    """The open and closed headers have the same length, so that closing a recording rewrites the line in place."""
    state = "done" if closed else "open"
    return f"{','.join(TITLES)},cupool_v{VERSION}_{state}\n".encode()
