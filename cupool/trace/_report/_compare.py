"""Which stacks grew or shrank between two traces."""

from dataclasses import asdict, dataclass
from typing import Any

from cupool._util.sites import callers_text, shortened
from cupool._util.sizes import format_bytes
from cupool._util.text import plural, printable
from cupool.trace._report._holdings import Amount, Holdings
from cupool.trace._report._matching import matching_frames
from cupool.trace._report._summary import MAX_ROWS, Summary
from cupool.trace._stacks import Stacks

_ROWS_SHOWN = 10
_TOTALS = {
    "peak_live_bytes": "Peak live",
    "peak_held_bytes": "Peak held",
    "peak_host_bytes": "Peak on host",
    "live_bytes_at_end": "Never freed",
}


@dataclass(frozen=True)
class Change:
    site: str
    frames: tuple[str, ...]
    """The user's own, the outermost first, as the later trace names them. The last is the call site."""
    change_bytes: int
    before_bytes: int
    after_bytes: int
    before_blocks: int
    after_blocks: int


class Comparison:
    def __init__(self, before: Summary, after: Summary) -> None:
        self._before, self._after = before, after
        self._renamed = matching_frames(before.stacks, after.stacks)
        self._with_callers = before.stacks.has_callers() and after.stacks.has_callers()
        self._at_peak = self._changes(before.at_peak, after.at_peak)
        self._at_end = self._changes(before.at_end, after.at_end)
        self.warnings = [*before.warnings, *after.warnings]
        for one, other in ((before, after), (after, before)):
            if not one.has_sites:
                self.warnings.append(f"{one.file} has no call sites, so only its totals can be compared")
            elif other.stacks.has_callers() and not one.stacks.has_callers():
                self.warnings.append(f"{one.file} has no stacks, so the traces are compared by call site")

    def _changes(self, before: Holdings, after: Holdings) -> list[Change]:
        def frames(stacks: Stacks, stack: int) -> tuple[str, ...]:
            return stacks.own_frames(stack) if self._with_callers else (stacks.sites[stack],)

        if not (self._before.has_sites and self._after.has_sites):
            return []
        old = before.grouped(lambda stack: tuple(self._renamed[frame] for frame in frames(before.stacks, stack)))
        new = after.grouped(lambda stack: frames(after.stacks, stack))
        changes = []
        for stack in old | new:
            was, now = old.get(stack, Amount()), new.get(stack, Amount())
            if was.bytes != now.bytes:
                difference = now.bytes - was.bytes
                changes.append(Change(stack[-1], stack, difference, was.bytes, now.bytes, was.blocks, now.blocks))
        return sorted(changes, key=lambda change: -abs(change.change_bytes))

    def as_json(self) -> dict[str, Any]:
        def totals(summary: Summary) -> dict[str, Any]:
            return {name: getattr(summary, name) for name in ("file", *_TOTALS)}

        return {
            "before": totals(self._before),
            "after": totals(self._after),
            "changes_at_peak": [asdict(change) for change in self._at_peak[:MAX_ROWS]],
            "changes_at_end": [asdict(change) for change in self._at_end[:MAX_ROWS]],
            "warnings": self.warnings,
        }

    def text(self) -> str:
        lines = [f"Before: {self._before.file}", f"After:  {self._after.file}", ""]
        lines.append(f"{'':14}{'Before':>12}{'After':>12}{'Change':>13}")
        for name, title in _TOTALS.items():
            was, now = getattr(self._before, name), getattr(self._after, name)
            if was is not None and now is not None and (was or now or name != "peak_host_bytes"):
                lines.append(f"  {title:12}{format_bytes(was):>12}{format_bytes(now):>12}{_signed(now - was):>13}")
        if self._before.has_sites and self._after.has_sites:
            lines += self._section("at the peak", self._at_peak)
            lines += self._section("at the end", self._at_end)
        return "\n".join(lines)

    def _section(self, moment: str, changes: list[Change]) -> list[str]:
        if not changes:
            return ["", f"No stack grew or shrank {moment}."]
        lines = []
        for verb, sign in (("Grew", 1), ("Shrank", -1)):
            rows = [change for change in changes if change.change_bytes * sign > 0]
            if rows:
                lines += ["", f"{verb} {moment}"]
            for change in rows[:_ROWS_SHOWN]:
                lines += self._change_lines(change)
            rest = [change.change_bytes for change in rows[_ROWS_SHOWN:]]
            if rest:
                lines.append(f"  {_signed(sum(rest)):>12}  in {plural(len(rest), 'more stack')}")
        return lines

    def _change_lines(self, change: Change) -> list[str]:
        site, *callers = (shortened(frame, self._after.folder) for frame in reversed(change.frames))
        sizes = f"{format_bytes(change.before_bytes)} to {format_bytes(change.after_bytes)}"
        blocks = f"{change.before_blocks:,} to {plural(change.after_blocks, 'block')}"
        lines = [f"  {_signed(change.change_bytes):>12}  {printable(site, 200)}: {sizes}, {blocks}"]
        code = self._after.stacks.code.get(change.site)
        if code:
            lines.append(f"{'':18}{printable(code, 80)}")
        if callers:
            lines.append(f"{'':18}{callers_text(callers)}")
        return lines


def _signed(count: int) -> str:
    return f"{'+' if count > 0 else ''}{format_bytes(count)}"
