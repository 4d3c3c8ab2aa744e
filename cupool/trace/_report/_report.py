"""One trace, read once, and each form in which it can be shown."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from cupool.trace._readers._read import open_log
from cupool.trace._readers._source import Progress
from cupool.trace._report import _terminal
from cupool.trace._report._export import Export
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
        self._summary = summarise(log, device, self._export.add if pytorch else None)
        self._shown = self._summary.relative_to(folder)
        self.warnings = self._summary.warnings

    def as_json(self) -> dict[str, Any]:
        return self._summary.as_json()

    def text(self) -> str:
        return "\n".join(_terminal.report_lines(self._shown))

    def page(self, title: str | None = None, notes: Sequence[str] = ()) -> bytes:
        """`notes` go at the top, with the warnings."""
        from cupool.trace._report import _page

        return _page.render(dataclasses.replace(self._shown, file=title or self._shown.file), notes).encode()

    def pytorch(self) -> bytes:
        return self._export.dumps()
