"""What a run was asked to do. The environment carries it to each process."""

import dataclasses
import json
import os
from typing import Any

_VARIABLE = "CUPOOL_RUN"


@dataclasses.dataclass
class Settings:
    pool: dict[str, Any]
    """Arguments of `install`, in its order."""
    libraries: list[str]
    title: str
    folder: str
    """Where the run began."""
    module: str | None
    simulate: int | None
    """The bytes on each simulated device, in a dry run."""
    compute: bool
    devices: int
    trace: str | None
    html: str | None
    as_json: bool
    pid: int
    """Of the first process."""
    trace_lock: int
    """The first process's descriptor that keeps other runs from its trace, or -1."""
    html_version: str
    """Tells whether another run has written the page since this one began."""
    ledger: str = ""
    scratch: str | None = None
    """The folder that holds the traces, where they serve only to make the page."""

    def as_text(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def export(self) -> None:
        os.environ[_VARIABLE] = self.as_text()

    @staticmethod
    def inherited() -> "Settings | None":
        text = os.environ.get(_VARIABLE)
        return Settings(**json.loads(text)) if text else None
