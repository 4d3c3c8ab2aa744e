"""Pieces of HTML shared by the report page and the notebook view. Every name is escaped here, and nowhere else."""

import html
from collections.abc import Iterable, Sequence

from cupool._util.sizes import format_bytes
from cupool._util.text import printable


class Markup(str):
    """HTML, as opposed to text that has yet to be escaped."""


def text(value: str) -> Markup:
    return value if isinstance(value, Markup) else Markup(html.escape(printable(value, 400)))


def size(count: int) -> Markup:
    return Markup(f'<span title="{count:,} bytes">{format_bytes(count)}</span>')


def bar(part: int, whole: int) -> Markup:
    share = part / whole if whole else 0
    return Markup(
        f'{share:.0%} <span style="display:inline-block;width:80px;height:9px;background:#8883;text-align:left">'
        f'<span style="display:block;width:{share:.1%};height:9px;background:#2563eb"></span></span>'
    )


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], names: int | None = None) -> Markup:
    """Column `names` holds names and may wrap; the rest hold numbers."""

    def row(tag: str, cells: Sequence[str]) -> str:
        styles = ("text-align:right;white-space:nowrap", "text-align:left;overflow-wrap:anywhere;width:100%")
        inner = "".join(f'<{tag} style="{styles[at == names]}">{text(cell)}</{tag}>' for at, cell in enumerate(cells))
        return f"<tr>{inner}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return Markup(f"<table><thead>{row('th', titles)}</thead><tbody>{body}</tbody></table>")
