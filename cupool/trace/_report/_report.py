"""One trace, read once, and each form in which it can be shown."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from cupool.trace._readers._read import open_log
from cupool.trace._readers._source import Progress
from cupool.trace._report import _terminal
from cupool.trace._report._compare import Comparison
from cupool.trace._report._export import Export
from cupool.trace._report._job import Job
from cupool.trace._report._summarise import summarise


class Report:
    """The forms that people read name call sites from `folder`. JSON and the PyTorch snapshot keep whole paths."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        folder: str,
        device: int | None = None,
        page: bool = False,
        pytorch: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """`page` and `pytorch` say that the method of that name will be called, as each needs more than the summary."""
        log = open_log(path, progress)
        self._export = Export(log)
        self._summary = summarise(log, device, self._export.add if pytorch else None, bands=page).relative_to(folder)
        self.warnings = self._summary.warnings

    def as_json(self) -> dict[str, Any]:
        return self._summary.as_json()

    def text(self) -> str:
        return "\n".join(_terminal.report_lines(self._summary))

    def page(self, title: str | None = None, notes: Sequence[str] = (), job: Job | None = None) -> bytes:
        """`notes` go at the top, with the warnings."""
        from cupool.trace._report import _page

        summary = dataclasses.replace(self._summary, file=title or self._summary.file)
        return _page.render(summary, notes, job or Job()).encode()

    def compared_with(self, before: "Report") -> Comparison:
        return Comparison(before._summary, self._summary)

    def pytorch(self) -> bytes:
        return self._export.dumps()
