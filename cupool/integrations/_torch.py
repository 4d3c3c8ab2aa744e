"""Makes the C interface PyTorch's allocator, and tells the pool what that interface leaves out."""

import ctypes
import functools
from typing import Any

import torch

from cupool._alloc.capi import library_path
from cupool._alloc.installation import installation
from cupool._cupy.interrupts import finalizer
from cupool._native import check, lib
from cupool.integrations import IntegrationError, _torch_graphs

_CALLBACKS = {"set_record_stream_fn": "cupool_torch_record_stream", "set_reset_fn": "cupool_torch_reset"}
_TOO_LATE = (
    "it is too late for cupool to serve PyTorch, which has already started CUDA or been given another allocator. "
    'Call cupool.install(libraries=["torch", ...]) before anything uses torch.cuda, or use `cupool run --libraries`'
)
_attached = False


def _check() -> None:
    if not torch.version.cuda:
        raise IntegrationError(f"PyTorch {torch.__version__} was built without CUDA, so it has no allocator to replace")
    if not _attached and (torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() == "pluggable"):
        raise IntegrationError(_TOO_LATE)
    _allocator()


def _attach() -> None:
    global _attached
    if _attached:
        return
    try:
        torch.cuda.memory.change_current_allocator(_allocator())
    except RuntimeError as error:
        raise IntegrationError(_TOO_LATE) from error
    _attached = True
    _watch_streams(torch.cuda.Stream)
    _torch_graphs.watch_captures(torch.cuda.CUDAGraph, torch.cuda.current_stream)


def _detach() -> None:
    """PyTorch changes its allocator only once."""


@functools.cache
def _allocator() -> Any:
    allocator = torch.cuda.memory.CUDAPluggableAllocator(library_path(), "cupool_torch_alloc", "cupool_torch_free")
    native, library = allocator.allocator(), ctypes.CDLL(library_path())
    for setter, function in _CALLBACKS.items():
        if not hasattr(native, setter):
            raise IntegrationError(
                f"the pluggable allocator of PyTorch {torch.__version__} has no {setter}. cupool needs it to heed "
                "Tensor.record_stream and empty_cache, and will not run without: use another version of PyTorch"
            )
        getattr(native, setter)(ctypes.cast(getattr(library, function), ctypes.c_void_p).value)
    native.set_memory_fraction_fn(ctypes.cast(_fraction_callback, ctypes.c_void_p).value)
    return allocator


@finalizer  # ctypes drops what a callback raises
def _set_memory_fraction(fraction: float, device: int) -> None:
    """Without this, PyTorch would accept a cap and ignore it. To PyTorch 0 means nothing, and to the pool no limit."""
    pool = installation.shared_pool().device(device)
    pool.set_limit(max(1, fraction * pool._survey().device_total_bytes))


_fraction_callback = ctypes.CFUNCTYPE(None, ctypes.c_double, ctypes.c_int)(_set_memory_fraction)


def _watch_streams(stream_type: Any) -> None:
    """PyTorch never destroys its own streams, so the pool may ask them at any time. It cannot tell them by handle."""
    create = stream_type.__new__
    trusted = {0}

    @functools.wraps(create)
    def create_and_tell(*arguments: Any, **options: Any) -> Any:
        stream = create(*arguments, **options)
        handle = stream.cuda_stream
        external = stream.stream_id == handle
        if handle not in trusted and not external:
            check(lib.cp_capi_trust_stream(handle, stream.device_index))
            trusted.add(handle)
        return stream

    stream_type.__new__ = staticmethod(create_and_tell)
