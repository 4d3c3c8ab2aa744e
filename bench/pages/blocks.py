"""A generated block stands in its page between `<!-- NAME -->` and `<!-- end -->`."""

import re
from pathlib import Path

import cupool


def _pattern(page: Path, name: str, text: str) -> re.Pattern[str]:
    # A block whose end is missing must not swallow the text up to the end of the next.
    pattern = re.compile(rf"<!-- {name} -->(?:(?!<!--).)*<!-- end -->", re.DOTALL)
    if (found := len(pattern.findall(text))) != 1:
        raise cupool.CupoolError(f"{page} has {found} places between <!-- {name} --> and <!-- end -->, and needs one")
    return pattern


def check(page: Path, name: str) -> None:
    _pattern(page, name, page.read_text(encoding="utf-8"))


def replace(page: Path, name: str, content: str) -> None:
    text = page.read_text(encoding="utf-8")
    block = f"<!-- {name} -->\n\n{content}\n\n<!-- end -->"
    page.write_text(_pattern(page, name, text).sub(lambda _: block, text), encoding="utf-8")
