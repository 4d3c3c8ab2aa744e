"""Prints what a run came to, and writes its page."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from cupool._util.errors import CupoolError
from cupool._util.text import printable
from cupool.cli._run import _launch, _outputs, _refusals, _savings_text, _summary, _terminal, _verdict
from cupool.cli._run._outcome import Outcome, Usage, work_out
from cupool.cli._run._settings import Settings
from cupool.trace import MAX_ROWS

if TYPE_CHECKING:
    from cupool.cli._run._savings import Savings


def report(settings: Settings) -> None:
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        _Report(settings).deliver()


class _Report:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._outcome = work_out(settings)
        self._estimate = None if settings.simulate is None else _verdict.estimate(self._outcome, settings.simulate)
        self._savings: Savings | None = None
        self._savings_text: list[str] = []
        if settings.trace and not settings.scratch:
            _name_traces(self._outcome, Path(settings.trace), settings)

    def deliver(self) -> None:
        settings = self._settings
        if not settings.as_json:
            self._say(self._lines())
        if settings.savings:
            self._replay()
        if settings.as_json:
            # One write, since other ranks may share the stream.
            sys.stdout.write(f"{json.dumps(self._as_json())}\n")
            sys.stdout.flush()
        elif self._savings_text:
            self._say(_paragraph(self._savings_text))
        if settings.html:
            try:
                page = self._write_page(Path(settings.html))
            except (CupoolError, OSError) as error:
                self._say([f"cupool: no page was written: {error}"])
            else:
                self._say([f"cupool: wrote {printable(str(page))}"])

    def _say(self, lines: list[str]) -> None:
        _terminal.say(lines, self._settings.folder)

    def _shown(self) -> Outcome:
        """Without the traces that are about to be deleted."""
        if not self._settings.scratch:
            return self._outcome
        main, *children = (dataclasses.replace(usage, trace=None) for usage in self._outcome.processes)
        return dataclasses.replace(self._outcome, main=main, children=children)

    def _lines(self) -> list[str]:
        lines = _summary.lines(self._shown(), self._settings)
        if estimate := self._estimate:
            lines += _paragraph([f"verdict: {estimate.sentence}", *estimate.remarks, _estimate_note(self._settings)])
        if not self._settings.savings:
            lines += _paragraph(_savings_text.on_mpi(self._outcome))
        return lines

    def _replay(self) -> None:
        from cupool.cli._run import _savings

        outcome = self._outcome
        try:
            self._savings = _savings.work_out(outcome)
        except (CupoolError, OSError) as error:
            self._say([f"cupool: there are no savings to show: {error}"])
            return
        has_run_out = any(usage.first_failure for usage in outcome.processes) or bool(_refusals.find(outcome.notes))
        self._savings_text = _savings_text.sentences(self._savings, outcome, has_run_out)

    def _as_json(self) -> dict[str, object]:
        main, *children = (dataclasses.asdict(usage) for usage in self._shown().processes)
        for usage in (main, *children):
            del usage["sites_at_peak"][MAX_ROWS:]
        result = main | {"children": children, "simulated": self._estimate is not None}
        if self._estimate:
            result |= dataclasses.asdict(self._estimate) | {"note": _estimate_note(self._settings)}
        if self._settings.savings:
            savings = self._savings
            result["needs_bytes"] = savings and {"cupy": savings.cupy, "cupool": savings.cupool}
            result["needs_bytes_with_vmm"] = savings and savings.with_vmm
            result["savings"] = self._savings_text
        return result

    def _write_page(self, page: Path) -> Path:
        from cupool._util import files
        from cupool.trace import Job, Report

        settings, outcome, savings = self._settings, self._outcome, self._savings
        # Of equals, the first process; but a killed child, whose peak is unknown, before one that allocated nothing.
        shown = max(outcome.processes, key=lambda usage: (usage.peak_live_bytes, not usage.finished))
        if not shown.trace or not Path(shown.trace).is_file():
            raise CupoolError("the trace cannot be read back")
        notes = [_terminal.shortened(note, settings.folder) for note in self._page_notes(shown)]
        job = Job(
            is_dry_run=self._estimate is not None,
            capacity_bytes=self._capacity_to_draw(shown),
            peak_held_bytes=shown.peak_held_bytes + shown.other_bytes if self._estimate and shown.finished else None,
            needs=(_savings_text.size(savings.cupy), _savings_text.size(savings.cupool)) if savings else None,
        )
        content = Report(shown.trace, folder=settings.folder, page=True).page(settings.title, notes, job)
        with _outputs.unless_written_since(page, settings.html_version, settings.pid) as own:
            files.write_whole(own, content)
        return own

    def _page_notes(self, shown: Usage) -> list[str]:
        notes = []
        if estimate := self._estimate:
            sentence = estimate.sentence[0].upper() + estimate.sentence[1:]
            notes.append("\n".join([sentence, *estimate.remarks, _estimate_note(self._settings)]))
        if self._savings_text:
            notes.append("\n".join(self._savings_text))
        count = len(self._outcome.children) + self._outcome.has_main
        if count > 1:
            which = "the first process" if shown is self._outcome.main else shown.name
            notes.append(f"This page shows {which}, which had the highest peak of {count} processes.")
        return notes

    def _capacity_to_draw(self, shown: Usage) -> int | None:
        """The page adds the devices up. Unless it was asked for, a line far above the peak would flatten the plot."""
        capacity = (self._settings.simulate or shown.device_bytes or 0) * max(len(shown.devices), 1)
        is_near = self._estimate is not None and capacity <= 4 * shown.peak_held_bytes
        return capacity if capacity and (self._settings.savings or is_near) else None


def _paragraph(sentences: list[str]) -> list[str]:
    return [f"{'  ' if number else 'cupool: '}{sentence}" for number, sentence in enumerate(sentences)]


def _estimate_note(settings: Settings) -> str:
    scope = "" if settings.compute else ", which computed no values"
    return (
        f"This is an estimate from the simulator{scope}. "
        "It leaves out the CUDA context and what the CUDA libraries allocate for themselves."
    )


def _name_traces(outcome: Outcome, wanted: Path, settings: Settings) -> None:
    """Each process but the first has written job.PID.csv. Now it is known which is the job itself, or a whole rank."""
    if settings.is_command and not (outcome.has_main and _rename_trace(outcome.main, wanted, force=True)):
        wanted.unlink(missing_ok=True)  # it was only reserved
    ranks = [usage.rank for usage in outcome.processes]
    for usage in outcome.children:
        if usage.rank is not None and ranks.count(usage.rank) == 1:
            _rename_trace(usage, _outputs.labelled(wanted, f"rank{usage.rank}"), settings.force)


def _rename_trace(usage: Usage, path: Path, force: bool) -> bool:
    if not usage.trace or (path.exists() and not force):
        return False
    try:
        Path(usage.trace).replace(path)
    except OSError:
        return False
    usage.trace = str(path)
    return True


if __name__ == "__main__":
    _settings = Settings(**json.loads(sys.argv[1]))
    with contextlib.suppress(KeyboardInterrupt):
        if sys.stdin.buffer.readline():  # if not, the program crashed as Python shut down, and took the ledger with it
            report(_settings)
    _launch.remove_scratch(_settings)
