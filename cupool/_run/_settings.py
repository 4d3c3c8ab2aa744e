"""What a run was asked to do. The environment carries it to each process."""

import dataclasses
import json
import os
from typing import Any

_VARIABLE = "CUPOOL_RUN"


@dataclasses.dataclass
class Settings:
    pool: dict[str, Any]
    """Arguments for `install`."""
    libraries: list[str]
    title: str
    folder: str
    """Where the run began."""
    module: str | None
    simulate: int | None
    """The bytes on each simulated device, in a dry run."""
    devices: int
    trace: str | None
    html: str | None
    as_json: bool
    pid: int
    """Of the first process."""
    ledger: str = ""

    def export(self) -> None:
        os.environ[_VARIABLE] = json.dumps(dataclasses.asdict(self))

    @staticmethod
    def inherited() -> "Settings | None":
        text = os.environ.get(_VARIABLE)
        return Settings(**json.loads(text)) if text else None
