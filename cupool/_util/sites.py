"""Call sites: how one is named, and how the bytes of several are listed."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cupool._util import markup
from cupool._util.sizes import format_bytes
from cupool._util.text import plural, printable

UNKNOWN_SITE = "(no call site)"
_LONGEST_NAME = 200


@dataclass(frozen=True)
class SiteUse:
    """The live blocks that one line of code allocated."""

    site: str
    bytes: int
    blocks: int


def site_name(filename: str, line: int, function: str) -> str:
    return f"{filename}:{line} ({function})"


def split_site(site: str) -> tuple[str, int, str]:
    """The file, line and function. Text of another shape counts as a file name."""
    match = re.fullmatch(r"(.*):(\d{1,9}) \((.*)\)", site, re.DOTALL) if len(site) < 8192 else None
    return (match[1], int(match[2]), match[3]) if match else (site, 0, "")


def site_lines(
    sites: Sequence[SiteUse], total: int, rows: int = 10, source: Callable[[str], str] | None = None
) -> list[str]:
    """`source` gives the code at a site, where that is at hand."""
    lines = []
    for use in sites[:rows]:
        share = f"{use.bytes / total:.0%}" if total else ""
        lines.append(
            f"  {format_bytes(use.bytes):>11} {share:>4} {plural(use.blocks, 'block'):>13}  "
            f"{printable(use.site, _LONGEST_NAME)}"
        )
        if source and (code := source(use.site)):
            lines.append(f"{'':36}{printable(code, 80)}")
    if (rest := total - sum(use.bytes for use in sites[:rows])) > 0 and len(sites) > rows:
        lines.append(f"  {format_bytes(rest):>11} {rest / total:>4.0%} {'':>13}  elsewhere")
    return lines


def site_table(sites: Sequence[SiteUse], total: int) -> markup.Markup:
    rows = [[markup.size(use.bytes), markup.bar(use.bytes, total), f"{use.blocks:,}", use.site] for use in sites]
    if (rest := total - sum(use.bytes for use in sites)) > 0:
        rows.append([markup.size(rest), markup.bar(rest, total), "", "(elsewhere)"])
    return markup.table(["Bytes", "Share", "Blocks", "Call site"], rows, names=3)
