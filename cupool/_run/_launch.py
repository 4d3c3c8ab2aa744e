"""Becomes the user's program."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from cupool._run._settings import Settings

BOOT = str(Path(__file__).with_name("boot"))


def launch(settings: Settings, arguments: list[str]) -> NoReturn:
    """`arguments` are what would follow `python`."""
    settings.export()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [BOOT, os.environ.get("PYTHONPATH")]))
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, *arguments])
