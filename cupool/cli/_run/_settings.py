"""What a run was asked to do. The environment carries it to each process."""

import dataclasses
import json
import os
from typing import Any

VARIABLE = "CUPOOL_RUN"


@dataclasses.dataclass
class Settings:
    pool: dict[str, Any]
    """The arguments of `install` that the command line gave."""
    libraries: list[str]
    title: str
    folder: str
    """Where the run began."""
    is_command: bool
    """Whether the first process only waits for a command, as opposed to being the program."""
    simulate: int | None
    """The bytes on each simulated device, in a dry run."""
    compute: bool
    devices: int
    trace: str | None
    html: str | None
    savings: bool
    as_json: bool
    force: bool
    pid: int
    """Of the first process."""
    trace_lock: int
    """The first process's descriptor that keeps other runs from its trace, or -1."""
    html_version: str
    """Tells whether another run has written the page since this one began."""
    ledger: str = ""
    scratch: str | None = None
    """The folder that holds the traces, where they serve only to make the page or to find the savings."""
    own_packages: list[str] = dataclasses.field(default_factory=list)
    """Those of the processes above this one. A worker cannot tell from its own command line."""

    def as_text(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def export(self) -> None:
        os.environ[VARIABLE] = self.as_text()

    @staticmethod
    def inherited() -> "Settings | None":
        text = os.environ.get(VARIABLE)
        return Settings(**json.loads(text)) if text else None
