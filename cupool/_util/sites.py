"""Call sites: how one is named, and how the bytes of several are listed."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cupool._util import markup
from cupool._util.sizes import format_bytes
from cupool._util.text import plural, printable

UNKNOWN_SITE = "(no call site)"
_LONGEST_NAME = 200
_CALLERS_SHOWN = 3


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


def shortened(site: str, folder: str) -> str:
    """With a file that lies under `folder` named from there."""
    return site.removeprefix(f"{folder}/") if folder else site


def without_folder(site: str) -> str:
    """The trace may come from Windows."""
    filename, _, _ = split_site(site)
    return site[max(filename.rfind("/"), filename.rfind("\\")) + 1 :]


def callers_text(callers: Sequence[str]) -> str:
    """`callers` has the innermost first."""
    names = [printable(without_folder(caller), _LONGEST_NAME) for caller in callers[:_CALLERS_SHOWN]]
    return f"called from {', from '.join(names)}{', ...' if len(callers) > len(names) else ''}"


def site_lines(
    sites: Sequence[SiteUse],
    total: int,
    rows: int = 10,
    source: Callable[[str], str] | None = None,
    *,
    callers: Mapping[str, Mapping[tuple[str, ...], int]] | None = None,
    folder: str = "",
) -> list[str]:
    """`source` gives the code at a site. `callers` splits each site's bytes by its callers, the innermost first."""
    lines = []
    for use in sites[:rows]:
        share = f"{use.bytes / total:.0%}" if total else ""
        lines.append(
            f"  {format_bytes(use.bytes):>11} {share:>4} {plural(use.blocks, 'block'):>13}  "
            f"{printable(shortened(use.site, folder), _LONGEST_NAME)}"
        )
        code = source(use.site) if source else ""
        if code:
            lines.append(f"{'':36}{printable(code, 80)}")
        if callers:
            lines += [f"{'':36}{line}" for line in _caller_lines(callers.get(use.site, {}))]
    rest = total - sum(use.bytes for use in sites[:rows])
    if rest > 0 and len(sites) > rows:
        lines.append(f"  {format_bytes(rest):>11} {rest / total:>4.0%} {'':>13}  elsewhere")
    return lines


def _caller_lines(amounts: Mapping[tuple[str, ...], int]) -> list[str]:
    texts: Counter[str] = Counter()
    for callers, size in amounts.items():
        if callers:
            texts[callers_text(callers)] += size
    if list(texts.values()) == [sum(amounts.values())]:
        return list(texts)
    lines = [f"{format_bytes(size)} {text}" for text, size in texts.most_common(_CALLERS_SHOWN)]
    rest = [size for _, size in texts.most_common()[_CALLERS_SHOWN:]]
    if rest:
        lines.append(f"{format_bytes(sum(rest))} from {plural(len(rest), 'other caller')}")
    return lines


def site_table(sites: Sequence[SiteUse], total: int, describe: Callable[[str], str] = str) -> markup.Markup:
    """`describe` gives the text or markup that stands for a site."""
    rows = [
        [markup.size(use.bytes), markup.bar(use.bytes, total), f"{use.blocks:,}", describe(use.site)] for use in sites
    ]
    rest = total - sum(use.bytes for use in sites)
    if rest > 0:
        rows.append([markup.size(rest), markup.bar(rest, total), "", "(elsewhere)"])
    return markup.table(["Bytes", "Share", "Blocks", "Call site"], rows, names=3)
