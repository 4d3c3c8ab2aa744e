"""Finds functions in a shared library's symbol table, including those that it does not export."""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, link
_SYMBOL = struct.Struct("<IBxHQQ")  # name, type, section, address, size
_SYMBOL_TABLE, _FUNCTION = 2, 2


class Function(NamedTuple):
    name: str
    offset: int
    size: int


def functions(library: Path, prefixes: tuple[bytes, ...]) -> Iterator[Function]:
    """The functions defined in a 64-bit little-endian ELF file whose names start with one of `prefixes`."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        (first,) = struct.unpack_from("<Q", image, 0x28)
        (count,) = struct.unpack_from("<H", image, 0x3C)
        sections = list(_SECTION.iter_unpack(image[first : first + count * _SECTION.size]))
        for kind, offset, size, link in sections:
            if kind != _SYMBOL_TABLE:
                continue
            _, names_offset, names_size, _ = sections[link]
            names = image[names_offset : names_offset + names_size]
            for name, info, section, address, length in _SYMBOL.iter_unpack(image[offset : offset + size]):
                if info & 0xF == _FUNCTION and section and names.startswith(prefixes, name):
                    yield Function(names[name : names.index(b"\0", name)].decode(), address, length)
