"""Tables in Markdown, which read well enough in a terminal too."""

from collections.abc import Iterable, Sequence


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are text, and the others are figures."""
    rule = "|" + "---|" * labels + "--:|" * (len(titles) - labels)
    first, *others = (f"| {' | '.join(cells)} |" for cells in (titles, *rows))
    return "\n".join([first, rule, *others])


def gib(size: float) -> str:
    return f"{size / 2**30:.2f}"
