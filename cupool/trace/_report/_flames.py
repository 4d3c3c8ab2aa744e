"""The stacks that the page's script draws as flame graphs."""

import itertools
from typing import Any

from cupool._util.sites import shortened, without_folder
from cupool._util.text import printable
from cupool.trace._report._holdings import Holdings
from cupool.trace._report._source_lines import source_line
from cupool.trace._report._summary import Summary

# These bound the page's size. Past them, the smaller stacks keep only their call site, and then not even that.
MAX_STACKS = 2000
MAX_TOTAL_FRAMES = 200_000
_OTHER_CALLERS = "(other callers)"
_OTHER_SITES = "(other sites)"

_Frames = tuple[str, ...]


def flame_data(summary: Summary) -> dict[str, Any]:
    """Each stack lists its frames twice, as numbers in `frames`: all of them, and only the user's own."""
    numbers: dict[str, int] = {}

    def numbered(frames: _Frames) -> list[int]:
        return [numbers.setdefault(frame, len(numbers)) for frame in frames]

    graphs = {
        moment: [
            {"all": numbered(frames), "own": numbered(own), "bytes": amount.bytes, "blocks": amount.blocks}
            for (frames, own), amount in holdings.grouped(_drawn_frames(holdings).__getitem__).items()
        ]
        for moment, holdings in (("peak", summary.at_peak), ("end", summary.at_end))
    }
    bands = {site: band for band, site in enumerate(summary.bands)}
    frames = [
        {
            "name": printable(shortened(frame, summary.folder), 400),
            "label": label(frame),
            "code": printable(source_line(summary.stacks, frame)),
            "band": bands.get(frame),
        }
        for frame in numbers
    ]
    return {"frames": frames, **graphs}


def label(frame: str) -> str:
    """Without the folder, to fit in a box or a legend."""
    return printable(without_folder(frame), 80)


def _drawn_frames(holdings: Holdings) -> dict[int, tuple[_Frames, _Frames]]:
    stacks = holdings.stacks
    sites = {use.site for use in itertools.islice(holdings.by_site(), MAX_STACKS)}
    drawn: dict[int, tuple[_Frames, _Frames]] = {}
    total_frames = 0
    for stack in holdings.by_stack:
        if len(drawn) < MAX_STACKS and total_frames < MAX_TOTAL_FRAMES:
            drawn[stack] = stacks.frames(stack), stacks.own_frames(stack)
            total_frames += len(drawn[stack][0])
        else:
            frames = (_OTHER_CALLERS, stacks.sites[stack]) if stacks.sites[stack] in sites else (_OTHER_SITES,)
            drawn[stack] = frames, frames
    return drawn
