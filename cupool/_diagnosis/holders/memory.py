"""Recognises CuPy's arrays and pointers, and finds the block that each one keeps alive."""

import bisect
from collections.abc import Mapping
from typing import NamedTuple

from cupool._cupy import binding


class Layout(NamedTuple):
    bytes: int
    shape: tuple[int, ...]
    dtype: object
    is_view: bool

    def __str__(self) -> str:
        """In the words of NumPy's own error."""
        return f"shape {self.shape} and data type {self.dtype}"


class Blocks:
    """The blocks to look for."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        """`sizes` gives the bytes at each address."""
        cupy = binding.module()
        self.sizes = sizes
        self._addresses = sorted(sizes)
        self.array_type: type = cupy.ndarray.__base__  # the compiled part
        self._pointer_type: type = cupy.cuda.MemoryPointer
        self._memory_type: type = cupy.cuda.BaseMemory
        self.types = self.array_type, self._pointer_type, self._memory_type
        # CuPy's own descriptors, which a subclass cannot override.
        self._pointer_of = vars(self.array_type)["data"].__get__
        self._memory_of = vars(self._pointer_type)["mem"].__get__
        self._start_of = vars(self._memory_type)["ptr"].__get__
        self._layout_of = [vars(self.array_type)[name].__get__ for name in ("nbytes", "shape", "dtype", "base")]

    def address_under(self, thing: object) -> int | None:
        """The block of an array, a pointer or a memory object; None if it is not one that is looked for."""
        if issubclass(type(thing), self.array_type):
            thing = self._pointer_of(thing)
        if issubclass(type(thing), self._pointer_type):
            thing = self._memory_of(thing)
        if not issubclass(type(thing), self._memory_type):
            return None
        start: int = self._start_of(thing)
        if start in self.sizes:
            return start
        # A planned pool's piece, or memory that came back from another library, can start inside its block.
        index = bisect.bisect_right(self._addresses, start) - 1
        if index < 0:
            return None
        address = self._addresses[index]
        return address if start < address + self.sizes[address] else None

    def layout(self, thing: object) -> Layout | None:
        """None for anything but an array."""
        if not issubclass(type(thing), self.array_type):
            return None
        size, shape, dtype, base = self._layout_of
        return Layout(size(thing), shape(thing), dtype(thing), base(thing) is not None)

    def layout_if_waiting(self, array: object) -> Layout | None:
        """CuPy gives a new array its shape and dtype first, and then asks for its memory."""
        dtype = self._layout_of[2]
        return self.layout(array) if self._pointer_of(array) is None and dtype(array) is not None else None
