"""Text as UTF-8, in whichever encoding it was saved."""

import codecs
import itertools
from collections.abc import Iterator

import charset_normalizer

from cupool.trace._readers._source import Source

# What editors and spreadsheets write. Where several fit, the earliest here is taken.
_EIGHT_BIT = ["ascii", "utf_8", "cp1252", "latin_1"]
_UTF_16 = ["utf_16", "utf_16_le", "utf_16_be"]
# The library scores prose near 0, columns of numbers up to 2, and UTF-16 read a byte at a time near 4.
_MOST_NOISE = 3
_SCORED_BYTES = 32  # the header


def as_utf8(source: Source, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """A file may be too long to hold, so the first piece that is more than ASCII settles its encoding."""
    pieces = _whole_characters(pieces)
    candidates = _EIGHT_BIT + _UTF_16
    for piece in pieces:
        matches = charset_normalizer.from_bytes(
            piece,
            steps=1,
            chunk_size=_SCORED_BYTES,
            threshold=_MOST_NOISE,
            cp_isolation=candidates,
            preemptive_behaviour=False,
        )
        if not matches:
            raise source.wrong_kind("it is not text")
        fitting = [match.encoding for match in matches]
        encoding = next(name for name in _EIGHT_BIT + fitting if name in fitting)
        if encoding != "ascii":
            for text in codecs.iterdecode(itertools.chain([piece], pieces), encoding, "replace"):
                yield text.encode()
            return
        yield piece
        candidates = _EIGHT_BIT


def _whole_characters(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """In each of the encodings, a character ends at an even offset that follows two bytes under 128."""
    rest = b""
    for piece in pieces:
        text = rest + piece
        ends = range(len(text) - len(text) % 2, 0, -2)
        end = next((end for end in ends if text[end - 2 : end].isascii()), len(text))
        yield text[:end]
        rest = text[end:]
    if rest:
        yield rest
