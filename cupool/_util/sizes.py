"""Byte counts as people write and read them."""

import operator
import re
from fractions import Fraction

MAX_BYTES = 2**63 - 1
_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS |= {_letter: 1024**_power, f"{_letter}ib": 1024**_power, f"{_letter}b": 1000**_power}
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")


def parse_bytes(value: object, name: str = "size", also: str = "") -> int:
    """Read `2**30`, `"8GiB"` or `"1.5 GB"`. The error calls the value `name`, and lists `also` as accepted."""
    count = -1
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.lower())
        if match and match[2] in _UNITS:
            count = int(Fraction(match[1]) * _UNITS[match[2]])
    elif isinstance(value, float):
        count = int(value) if value.is_integer() else -1
    elif not isinstance(value, bool) and hasattr(value, "__index__"):
        count = operator.index(value)
    if not 0 <= count <= MAX_BYTES:
        raise ValueError(
            f"{name} must be a number of bytes, or a size such as '512MiB' or '8GB' "
            f"(B, KiB, MiB, GiB, TiB, KB, MB, GB, TB){also}, not {value!r}"
        )
    return count


def exact_bytes(count: int) -> str:
    """`1536` becomes `1.50 KiB (1,536 bytes)`."""
    return format_bytes(count) if count < 1024 else f"{format_bytes(count)} ({count:,} bytes)"


def format_bytes(count: float) -> str:
    """`1536` becomes `1.50 KiB`."""
    if abs(count) < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"):
        count /= 1024
        if abs(count) < 1024 or unit == "EiB":
            break
    return f"{count:.2f} {unit}"
