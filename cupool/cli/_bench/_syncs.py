"""What a recorded program waited for, from a trace's optional last column, `Sync`.

A cell lists what the program did before its row, separated by spaces. S is a stream's label, and E an event's number.

    device, stream:S, event:E    the host waited for it
    record:E:S                   the event was recorded on the stream
    wait:E:S                     the stream waited for the event
"""

import csv
import gzip
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cupool._cupy import binding
from cupool._util.errors import InputError

_FORM = re.compile(r"device|stream:0x[0-9a-f]+|event:\d+|(record|wait):\d+:0x[0-9a-f]+")


class Sync(NamedTuple):
    action: str
    event: int | None
    stream: int | None

    @property
    def blocks_host(self) -> bool:
        return self.action in ("device", "stream", "event")


def read(path: Path, events: int, number_of: Callable[[str], int]) -> dict[int, list[Sync]]:
    """The syncs before each event that has any. `number_of` gives a stream's number from its label."""
    if not path.name.endswith((".csv", ".csv.gz")) or not path.is_file():
        return {}
    with path.open("rb") as file:
        opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rt", encoding="utf-8", errors="replace", newline="") as text:
        if not text.readline().rstrip().endswith(",Sync"):
            return {}
        cells = [row[-1] for row in csv.reader(text) if row]
    if len(cells) != events:
        raise InputError(f"{path}: with a Sync column, every row must allocate or free a block")
    return {index: [_parse(path, word, number_of) for word in cell.split()] for index, cell in enumerate(cells) if cell}


def _parse(path: Path, word: str, number_of: Callable[[str], int]) -> Sync:
    if not _FORM.fullmatch(word):
        raise InputError(
            f"{path}: {word!r} in the Sync column is not device, stream:S, event:E, record:E:S or wait:E:S"
        )
    action, *details = word.split(":")
    event = int(details[0]) if action in ("event", "record", "wait") else None
    stream = number_of(details[-1]) if action in ("stream", "record", "wait") else None
    return Sync(action, event, stream)


def perform(syncs: Sequence[Sync], events: dict[int | None, Any], switches: Sequence[Callable[[], object]]) -> None:
    """`events` holds the CUDA events by number. This leaves any stream current."""
    cuda = binding.module().cuda
    for action, number, stream in syncs:
        if stream is not None:
            switches[stream]()
        if number is not None and number not in events:
            events[number] = cuda.Event(disable_timing=True)
        match action:
            case "device":
                cuda.runtime.deviceSynchronize()
            case "stream":
                cuda.get_current_stream().synchronize()
            case "event":
                events[number].synchronize()
            case "record":
                events[number].record()
            case "wait":
                cuda.get_current_stream().wait_event(events[number])
