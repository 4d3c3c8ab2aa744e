"""One cell as a person or a spreadsheet may have written it. Each function raises `ValueError` with the cause."""

import re
import unicodedata
from datetime import UTC, datetime
from decimal import Decimal

INT64_MAX = 2**63 - 1

_PLAIN = re.compile(r"([0-9]+)(?:[.,](?:0{1,2}|0{4,}))?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,.' \u2019])[0-9]{3}(?:\1[0-9]{3})*(?P<zeros>(?!\1)[.,]0+)?")
_SCIENTIFIC = re.compile(r"[0-9]+(?:[.,][0-9]+)?[eE][+-]?[0-9]{1,3}")
_HEX = re.compile(r"(?:0x)?0*([0-9a-f]{1,16})(?:[.,]0+)?")
_CLOCK = re.compile(r"([0-9]{1,4}):([0-9]{2}):([0-9]{2})(?:[.,:]([0-9]{1,18}))? ?([ap]m)?")
_MINUTES = re.compile(r"([0-9]{2}):([0-9]{2})[.,]([0-9])")  # what a spreadsheet makes of a clock time
_ROUNDED = "was rounded, probably by a spreadsheet; use the original file, or save this column with all its digits"


def tidy(text: str) -> str:
    """Without case, padding, or full-width and no-break forms."""
    return unicodedata.normalize("NFKC", text).strip().strip('"').strip().lower()


def whole_number(text: str, separator: str) -> int:
    """`separator` is the file's: where it is a comma, a comma in a number is not a decimal mark."""
    text = tidy(text).replace("\u2212", "-")
    if not text:
        raise ValueError("is empty")
    if len(text) > 100:
        raise ValueError("is too long for a number")
    sign = -1 if text[0] == "-" else 1
    text = text[1:] if text[0] in "+-" else text
    match = _PLAIN.fullmatch(text)
    if match:
        return sign * int(match[1])
    match = _GROUPED.fullmatch(text)
    if match:
        mark, zeros = match[1], match["zeros"] or ""
        if text.count(mark) == 1 and not zeros and mark in ".," and mark != separator:
            raise ValueError(f"is ambiguous, as {mark!r} may mark thousands or a fraction. Save it as plain digits")
        return sign * int(text.removesuffix(zeros).replace(mark, ""))
    if _SCIENTIFIC.fullmatch(text):
        value = Decimal(text.replace(",", "."))
        if value and int(value.as_tuple().exponent) > 0:
            raise ValueError(_ROUNDED)
        if value == value.to_integral_value():
            return sign * int(value)
    raise ValueError("is not a whole number")


def handle(text: str) -> int:
    """A pointer or a stream. RMM writes both in hexadecimal, and a null one as `0` or `(nil)`."""
    text = tidy(text)
    if text in ("(nil)", "nil", "null", "nullptr"):
        return 0
    match = _HEX.fullmatch(text)
    if match:
        return int(match[1], 16)
    if _SCIENTIFIC.fullmatch(text):
        raise ValueError(_ROUNDED)
    raise ValueError("is not a hexadecimal number of 64 bits" if text else "is empty")


def moment(text: str) -> float:
    """A time of day or a date as seconds, or a plain number as it stands."""
    text = tidy(text)
    match = _CLOCK.fullmatch(text)
    if match:
        hour = int(match[1]) % 12 + 12 * (match[5] == "pm") if match[5] else int(match[1])
        return hour * 3600 + int(match[2]) * 60 + int(match[3]) + float(f"0.{match[4] or 0}")
    if re.fullmatch(r"[0-9]{1,20}(?:[.,][0-9]+)?(?:e-[0-9]{1,2})?", text):
        return float(text.replace(",", "."))
    if _SCIENTIFIC.fullmatch(text) or _MINUTES.fullmatch(text):
        raise ValueError("was rounded, probably by a spreadsheet")
    try:
        date = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError("is not a clock time, an ISO date or a number") from None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def tenths_of_seconds(text: str) -> int:
    """Since the hour began, for a time that was rounded to the form `02:11.1`."""
    match = _MINUTES.fullmatch(tidy(text))
    if not match:
        raise ValueError("is not in minutes, seconds and tenths")
    return int(match[1]) * 600 + int(match[2]) * 10 + int(match[3])
