"""Joins the core to CuPy: by its object layout and capsules if they check out, or else by its public API."""

import contextlib
import ctypes
import functools
import os
import struct
import sys
import threading
from types import ModuleType
from typing import Any

from cupool._cupy import watch
from cupool._native import check, core, lib
from cupool._util.errors import CupoolError

INSTALL_REMEDY = "Install the wheel for your CUDA version: pip install cupy-cuda12x, or cupy-cuda13x"
_DEVICE_SIGNATURE = "int (int __pyx_skip_dispatch)"
_STREAM_SIGNATURE = (
    "PyObject *(int __pyx_skip_dispatch, "
    "struct __pyx_opt_args_4cupy_4cuda_6stream_get_current_stream *__pyx_optional_args)"
)
_binding = threading.RLock()
_route: str | None = None
fallback_reason = ""


class CupyMissingError(CupoolError, ImportError):
    """CuPy cannot be imported."""


@functools.cache
def module() -> ModuleType:
    try:
        import cupy
    except ImportError as error:
        raise CupyMissingError(f"CuPy cannot be imported ({error}). {INSTALL_REMEDY}.") from error
    return sys.modules[cupy.__name__]


def loaded() -> bool:
    """Whether the program has imported CuPy. Until it has, there is no stream, device or pool of CuPy's to heed."""
    return sys.modules.get("cupy") is not None


def route() -> str:
    """Bind to CuPy if that is still to do, which starts CUDA. Returns "native" or "public"."""
    global _route, fallback_reason
    if _route is None:
        check(lib.cp_driver_start())
        cupy = module()
        with _binding:
            if _route is None:
                per_thread = sys.modules["cupy_backends.cuda.stream"].get_default_stream_ptr() == 2
                _bind_streams(cupy.cuda.Stream.null, 2 if per_thread else 0)
                watch.start(cupy)
                fallback_reason = _bind_native(cupy)
                _route = "public" if fallback_reason else "native"
    return _route


def current_device() -> int:
    check(lib.cp_driver_start())  # in a forked child, this says what to do and CuPy's error does not
    if not loaded():  # PyTorch and Numba can use a pool without it
        return max(int(lib.cp_current_device()), 0)
    route()
    return int(module().cuda.runtime.getDevice())


def on_device(device: int) -> contextlib.AbstractContextManager[object]:
    cuda = module().cuda
    return contextlib.nullcontext() if device == cuda.runtime.getDevice() else cuda.Device(device)


def is_cupys_pool(pool: object) -> bool:
    """cupool's pools pass `isinstance` too, so this goes by the type."""
    return issubclass(type(pool), module().cuda.MemoryPool)


def trim(pool: Any, device: int) -> None:
    """Trim one of CuPy's own pools. That may spoil a capture, so during one it is put off."""
    with on_device(device):
        if watch.capturing(module().cuda.get_current_stream()):
            watch.after_captures.append(functools.partial(trim, pool, device))
        else:
            pool.free_all_blocks()


def _bind_streams(null_stream: object, null_handle: int) -> None:
    core.bind_streams(_current_stream, watch.stream_lasts, _is_python_thread, null_stream, null_handle)


def _is_python_thread() -> bool:
    """The driver runs host callbacks in a thread of its own, for which `threading` has at most a stand-in."""
    thread = vars(threading)["_active"].get(threading.get_ident())
    return thread is not None and not isinstance(thread, vars(threading)["_DummyThread"])


def _current_stream(device: int) -> object:
    """Host pools work without CuPy, on the legacy stream, and follow it from the moment it is imported."""
    ask = getattr(sys.modules.get("cupy.cuda.stream"), "get_current_stream", None)
    return ask(device) if ask else None


def _bind_native(cupy: ModuleType) -> str:
    """Returns why the native route cannot be used, or "" once it is bound."""
    if os.environ.get("CUPOOL_HOOK", "").strip().lower() == "public":
        return "CUPOOL_HOOK=public is set"
    try:
        if not _layout_matches(cupy):
            return "CuPy's memory objects are laid out in another way"
        core.bind_native(
            cupy.cuda.BaseMemory,
            cupy.cuda.MemoryPointer,
            (sys.modules["cupy_backends.cuda.api.runtime"].__pyx_capi__["getDevice"], _DEVICE_SIGNATURE),
            (sys.modules["cupy.cuda.stream"].__pyx_capi__["get_current_stream"], _STREAM_SIGNATURE),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        return f"CuPy's C entry points differ ({error!r})"
    device, stream = core.probe()
    if device == cupy.cuda.runtime.getDevice() and stream is cupy.cuda.get_current_stream():
        return ""
    core.unbind_native()
    return "CuPy's C entry points disagree with its public ones"


def _layout_matches(cupy: ModuleType) -> bool:
    """Build both objects the public way, and look for their fields where the hook will write them."""
    memory = cupy.cuda.BaseMemory()
    memory.ptr, memory.size, memory.device_id = 0x1000, 0x2000, 7
    pointer = cupy.cuda.MemoryPointer(memory, 0x30)

    def fields(instance: object, layout: str) -> tuple[int, ...]:
        size = struct.calcsize(layout)
        if type(instance).__basicsize__ != object.__basicsize__ + size:
            return ()
        return struct.unpack(layout, ctypes.string_at(id(instance) + object.__basicsize__, size))

    collected = cupy.cuda.BaseMemory.__flags__ & 1 << 14  # Py_TPFLAGS_HAVE_GC
    return (
        not collected
        and fields(memory, "nNi0P") == (0x1000, 0x2000, 7)
        and fields(pointer, "PniP")[1:] == (0x1030, 7, id(memory))
    )


@functools.cache
def wrapper_type() -> Any:
    """A BaseMemory that owns one of the core's blocks, for when the block cannot be a BaseMemory itself."""

    class Block(module().cuda.BaseMemory):  # type: ignore[misc]
        def __init__(self, block: Any) -> None:
            self._block = block
            self.ptr, self.size, self.device_id = block.ptr, block.size, block.device_id

        @property  # type: ignore[misc]
        def __class__(self) -> type:
            theirs: type = self._block.__class__
            return type(self) if theirs is type(self._block) else theirs

        def __getattr__(self, name: str) -> Any:
            return getattr(object.__getattribute__(self, "_block"), name)

        def free(self) -> None:
            self.ptr = 0
            self._block.free()

    return Block


_bind_streams(None, 0)
