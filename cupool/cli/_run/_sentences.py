"""The one sentence of a dry run's verdict. It begins in lower case, to follow "verdict:"."""

from cupool._util.sizes import format_bytes
from cupool.cli._run._ledger import Note


def fits(capacity: int, room: str, first_read: str | None) -> str:
    unless = f", unless later sizes depend on the value read at {first_read}" if first_read else ""
    return f"fits in {format_bytes(capacity)} with {room}{unless}."


def does_not_fit(capacity: int, what: str, doubt: Note | None) -> str:
    unless = f", unless {_way_out(doubt)}" if doubt else ""
    return f"does not fit in {format_bytes(capacity)}{unless}: {what}."


def unknown(capacity: int, reason: str) -> str:
    return f"unknown for {format_bytes(capacity)}: {reason}."


def _way_out(doubt: Note) -> str:
    match doubt.kind:
        case "read":
            return f"its sizes depend on the value read at {doubt.details[0]}"
        case "unserved":
            return f"the call of {doubt.details[0]}, which needs a real GPU, changes what it does"
        case "violation":
            return "the rule of the driver that it broke changes what it does"
    return f"the dry run guessed too large a size at {doubt.details[0]}"
