"""The lines that held the memory at a peak, as notebooks and tests show them."""

import linecache
from collections import Counter

from cupool._diagnosis import call_sites
from cupool._diagnosis.places import origin
from cupool._util.sites import UNKNOWN_SITE, SiteUse, site_lines, split_site
from cupool.trace import Peaks

_ROWS = 5


def peak_lines(peaks: Peaks) -> list[str]:
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    code = {}
    for stack, size, blocks in peaks.stacks:
        site = call_sites.name(stack)
        name = origin(site, call_sites.callers(stack)) if site else UNKNOWN_SITE
        sizes[name] += size
        counts[name] += blocks
        file, line, _ = split_site(site)
        code[name] = linecache.getline(file, line).strip()
    uses = [SiteUse(name, size, counts[name]) for name, size in sizes.most_common()]
    return site_lines(uses, peaks.live_bytes, _ROWS, code.__getitem__)
