"""Writes to the user's terminal, which several processes may share."""

import contextlib
import os

from cupool._util.text import printable


def shortened(text: str, folder: str) -> str:
    """With the files under `folder` named from there."""
    return text.replace(f" {printable(folder)}/", " ")


def say(lines: list[str], folder: str) -> None:
    """In one write, so that another process's output cannot come between the lines."""
    text = shortened("".join(f"{line}\n" for line in lines), folder).encode(errors="backslashreplace")
    with contextlib.suppress(OSError):
        while text:
            text = text[os.write(2, text) :]
