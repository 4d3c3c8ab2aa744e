"""The requests that failed in a dry run, and whether the program got over each. `_failures.py` writes the notes."""

import enum
from dataclasses import dataclass

from cupool._util.sizes import format_bytes
from cupool.cli._run._ledger import Note

DOUBTS = ("read", "unknown_size", "upper_bound", "unserved", "violation")
"""After a note of one of these kinds, the program may no longer be doing what it would do on a GPU."""


class Fate(enum.Enum):
    """What became of a request's error."""

    CAUGHT = "the program's own code caught it"
    LIBRARY = "a library caught it"
    INTERNAL = "CuPy caught it, to make room and try again"
    LOST = "it ended a task, and nothing asked for the task's result"
    UNCAUGHT = "it ended a thread or a process"


@dataclass
class Refusal:
    pid: int
    what: str
    doubt: Note | None
    """The first that came before it."""
    is_handled: bool | None = False
    """None if a dry run cannot tell, for the reason in `remark`."""
    remark: str = ""
    is_outside: bool = False
    """Whether it went to the driver, past every pool."""


def describe(size: int, live: int, site: str, is_outside: bool = False, idle: int = 0) -> str:
    where = " outside the pool" if is_outside else ""
    cache = f" and {format_bytes(idle)} idle in the pool's cache" if idle else ""
    return f"{site} asks for {format_bytes(size)}{where} with {format_bytes(live)} live{cache}"


def find(notes: list[Note]) -> list[Refusal]:
    """In the order in which they happened."""
    fates = {(note.pid, note.details[0]): note.details[1:] for note in notes if note.kind == "fate"}
    last_acts = {(note.pid, note.details[0]) for note in notes if note.kind == "gave_up"}
    caught_elsewhere = {note.details[0] for note in notes if note.kind == "copy_caught"}
    doubts: dict[int, Note] = {}
    refusals = []
    for note in notes:
        if note.kind in DOUBTS:
            doubts.setdefault(note.pid, note)
        if note.kind != "refused":
            continue
        number, size, live, is_outside, idle, site = note.details
        what = describe(int(size), int(live), site, is_outside == "1", int(idle))
        refusal = Refusal(note.pid, what, doubts.get(note.pid), is_outside=is_outside == "1")
        # With no fate, the process was killed while the error was alive.
        fate, catcher = fates.get((note.pid, number), (Fate.UNCAUGHT.value, ""))
        went_on = (note.pid, number) not in last_acts
        match Fate(fate):
            case Fate.INTERNAL:
                continue
            case Fate.CAUGHT if went_on:
                refusal.is_handled = True
            case Fate.CAUGHT:
                refusal.remark = "The program caught the error, and did no more work on the GPU."
            case Fate.LIBRARY if went_on:
                refusal.is_handled = None
                refusal.remark = f"A library caught the error, at {catcher}, and may have left the work undone."
            case Fate.LOST if size in caught_elsewhere and went_on:
                refusal.is_handled = True
            case Fate.LOST if size in caught_elsewhere:
                refusal.is_handled = None
                refusal.remark = "The program caught the error in another process, and may have left the work undone."
            case Fate.LOST:
                refusal.remark = "The error ended a task, and the program never caught it."
        if int(idle) and not refusal.is_handled:
            remedy = "Call cupy.get_default_memory_pool().free_all_blocks() before that line, or pass --cache-limit."
            refusal.remark = f"{refusal.remark} The idle cache is the cause. {remedy}".lstrip()
        refusals.append(refusal)
    return refusals
