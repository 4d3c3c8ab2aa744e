"""Tells the simulator which memory each kernel is given, so that it knows which small uploads are still intact.

csrc/sim/uploads.c keeps them. A kernel that is launched some other way makes it forget them all.
"""

import ctypes
from collections.abc import Iterable
from typing import Any

import cupy
import numpy

from cupool._alloc.base import allocators
from cupool._native import ffi, lib
from cupool.sim import _control
from cupool.sim._dry import _doubts

_Judge = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint64)
_library_kernel = cupy.RawKernel("", "library")


def start() -> None:
    compile_module = cupy.cuda.compiler._compile_module_with_cache

    def compile_declaring_module(*arguments: object, **options: object) -> Any:
        module = _Module()
        module.load(b"")
        module._set_mapping(compile_module(*arguments, **options).mapping)
        return module

    cupy.cuda.compiler._compile_module_with_cache = compile_declaring_module
    _control._driver().cusim_keep_uploads(_judge)


def launch(*arguments: object) -> None:
    """A kernel on the current stream, in place of a library's. Arguments that are not memory are ignored."""
    addresses = tuple(numpy.uint64(address) for address in _addresses(arguments))
    _library_kernel((1,), (1,), addresses)


class _Module(cupy.cuda.function.Module):  # type: ignore[misc]
    def get_function(self, name: str | bytes) -> "_Function":
        name = name.decode() if isinstance(name, bytes) else name
        function = _Function(self, name)
        function.kernel_name = name
        return function


class _Function(cupy.cuda.function.Function):  # type: ignore[misc]
    kernel_name: str

    def __call__(self, grid: Any, block: Any, args: Any, *more: object, **options: object) -> None:
        _declare(self.kernel_name, args)
        super().__call__(grid, block, args, *more, **options)

    def linear_launch(self, size: int, args: Any, *more: object, **options: object) -> None:
        _declare(self.kernel_name, args)
        super().linear_launch(size, args, *more, **options)


def _declare(name: str, arguments: Iterable[object]) -> None:
    _doubts.on_kernel(name, arguments)
    addresses = _addresses(arguments)
    count = len(addresses)
    _control._driver().cusim_declare_kernel((ctypes.c_uint64 * count)(*addresses), ctypes.c_size_t(count))


def _addresses(arguments: Iterable[Any]) -> list[int]:
    """All that may be an address. The simulator passes over what is not."""
    found = []
    for argument in arguments:
        if isinstance(argument, cupy.ndarray):
            found.append(argument.data.ptr)
        elif isinstance(argument, cupy.cuda.MemoryPointer):
            found.append(argument.ptr)
        elif isinstance(argument, int | numpy.integer) and argument > 0:
            found.append(int(argument))
        elif isinstance(argument, numpy.ndarray | numpy.void):  # a struct, passed by value
            found += numpy.frombuffer(argument.tobytes(), numpy.uint64, argument.nbytes // 8).tolist()
    return found


def _is_alone(address: int, below: int, above: int) -> bool:
    """Whether the block that holds `address` lies between the other two. No, if it is not one of cupool's."""
    for pool in allocators():
        for handle in pool._handles().values():
            room = lib.cp_pool_blocks(handle, ffi.NULL, 0)
            blocks = ffi.new("cp_block_info[]", room)
            count = min(room, lib.cp_pool_blocks(handle, blocks, room))
            for block in blocks[0:count]:
                if block.address <= address < block.address + block.size:
                    return bool(below < block.address and block.address + block.size <= above)
    return False


_judge = _Judge(_is_alone)
