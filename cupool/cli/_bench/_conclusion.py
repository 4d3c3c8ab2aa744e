"""The one sentence that ends the overview."""

from collections.abc import Sequence

from cupool._util.sizes import format_bytes
from cupool._util.text import plural
from cupool.cli._bench._contenders import CUPOOL, CUPY
from cupool.cli._bench._rows import Cost, Row

_NOTICEABLE_SHARE = 0.01
_NOTICEABLE_SECONDS = 0.005


def sentence(rows: Sequence[Row], simulated: bool, timed: bool) -> str:
    """Without `timed`, the seconds mean nothing and are not mentioned."""
    where = "On the simulator" if simulated else "On this GPU"
    if CUPY not in rows[0].pools:
        return f"{where}, cupool was measured alone, so there is no saving to report."
    pairs = [(row.pools[CUPOOL], row.pools[CUPY]) for row in rows]
    complete = [(ours, theirs) for ours, theirs in pairs if not (ours.problem or theirs.problem)]
    clauses = [_memory(complete, len(pairs))] if complete else []
    searched = [pair for pair in complete if all(cost.needed_bytes for cost in pair)]
    if excesses := [share for ours, theirs in searched if (share := _change(ours.held_bytes, theirs.held_bytes)) > 0]:
        clauses.append(f"holds {_spread(excesses)} more of a roomy GPU on {_jobs(len(excesses), len(pairs))}")
    if complete and timed:
        clauses.append(_time(complete, "in the driver" if simulated else "on the replay"))
    for words, outcome in [
        ("completes {} where CuPy's pool fails", (False, True)),
        ("fails on {} where CuPy's pool does not", (True, False)),
        ("fails, as CuPy's pool does, on {}", (True, True)),
    ]:
        if count := sum((bool(ours.problem), bool(theirs.problem)) == outcome for ours, theirs in pairs):
            clauses.append(words.format(_jobs(count, len(pairs))))
    *leading, last = clauses
    return f"{where}, cupool {', it '.join(leading)}{', and it ' if leading else ''}{last}."


def _jobs(count: int, total: int) -> str:
    return "this job" if total == 1 else plural(count, "job")


def _change(ours: int | None, theirs: int | None) -> float:
    """As a share of theirs, and 0 if it is too small to notice."""
    share = ours / theirs - 1 if ours and theirs else 0
    return share if abs(share) >= _NOTICEABLE_SHARE else 0


def _memory(pairs: Sequence[tuple[Cost, Cost]], jobs: int) -> str:
    """By the GPU needed, or by the memory held if that was not searched for."""
    searched = all(ours.needed_bytes and theirs.needed_bytes for ours, theirs in pairs)
    verb = "needs" if searched else "holds"
    sizes = [[(cost.needed_bytes if searched else cost.held_bytes) or 0 for cost in pair] for pair in pairs]
    changes = [_change(ours, theirs) for ours, theirs in sizes]
    savings = [-change for change in changes if change < 0]
    losses = [change for change in changes if change > 0]
    if jobs == 1:
        ours, theirs = map(format_bytes, sizes[0])
        remark = "" if savings else ", so it saves nothing here"
        return f"{verb} {ours} of GPU memory where CuPy's pool {verb} {theirs}{remark}"

    parts = []
    for shares, word in (savings, "less"), (losses, "more"):
        if shares:
            parts.append((f"{_spread(shares)} {word}", "than", len(shares)))
    if same := len(changes) - len(savings) - len(losses):
        parts.append(("the same", "as", same))
    (amount, link, count), *others = parts
    which = f"all {jobs}" if count == jobs else f"{count} of the {jobs}"
    first = f"{verb} {amount} GPU memory {link} CuPy's pool on {which} jobs"
    *leading, last = [first, *(f"{amount} on {count}" for amount, _, count in others)]
    return f"{', '.join(leading)} and {last}" if leading else last


def _spread(shares: Sequence[float]) -> str:
    low, high = f"{min(shares):.0%}", f"{max(shares):.0%}"
    return low if low == high else f"{low} to {high}"


def _time(pairs: Sequence[tuple[Cost, Cost]], where: str) -> str:
    extra = max((ours.seconds or 0) - (theirs.seconds or 0) for ours, theirs in pairs)
    if extra < _NOTICEABLE_SECONDS:
        return f"spends no longer {where}"
    return f"spends {'up to ' if len(pairs) > 1 else ''}{extra:.2f} s longer {where}"
