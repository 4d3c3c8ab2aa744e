"""Writing a result without risk to a file that is already there."""

import os
from pathlib import Path

from cupool._errors import CupoolError


def write_whole(path: Path, content: bytes) -> None:
    """Leave either the whole new file or what was there before."""
    target = path.resolve()
    partial = target.with_name(f".cupool-{os.getpid()}.part")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(content)
            return
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CupoolError(f"cannot write {path}: {error.strerror or error}") from None
