"""The out-of-memory error: CuPy's own, with an account of where the memory is and what is most likely to help."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from cupool._alloc.snapshot import Snapshot, take
from cupool._cupy import binding
from cupool._native import lib
from cupool._util.sizes import format_bytes
from cupool._util.text import plural, printable

if TYPE_CHECKING:
    from cupool._alloc.pool import DevicePool

# About what a context and CuPy's kernels take. Less than this outside the pool is nobody's fault.
_USUAL_OUTSIDE_BYTES = 600 << 20


def out_of_memory(pool: "DevicePool", size: int) -> Exception:
    lib.cp_record_failure()
    arguments = size, pool.total_bytes(), pool.get_limit()
    error: Exception = binding.module().cuda.memory.OutOfMemoryError(*arguments)
    # The caller must get this error even if the account cannot be made.
    with contextlib.suppress(Exception):
        now = take(pool)
        error.args = (f"{error}\n{now}\nMost likely to help: {_advice(now, size)}",)
        _pickle_with_message(error, arguments)
    return error


def _pickle_with_message(error: Exception, arguments: tuple[int, ...]) -> None:
    """CuPy's `__reduce__` would build the short message again, and a subclass would need cupool to unpickle.

    pickle asks the instance, so the instance gets a recipe that restores both the message and the recipe.
    """
    state: dict[str, Any] = {"args": error.args}
    state["__reduce__"] = vars(error)["__reduce__"] = functools.partial(tuple, [type(error), arguments, state])


def _advice(now: Snapshot, size: int) -> str:
    lacking = max(size - now.available_bytes, 1)
    if size > now.device_total_bytes and now.backend != "managed":
        return (
            f"check the array's shape and dtype, or work on it in pieces: {format_bytes(size)} is more than the "
            "whole device."
        )
    if now.cached_bytes + now.device_free_bytes >= size and now.cached_bytes and _is_capturing():
        return "make this array before the graph capture begins: during one, the pool cannot take back busy memory."
    if now.fft_plan_bytes >= lacking:
        return "call cupy.fft.config.get_plan_cache().clear(), or cap that cache with its set_memsize()."
    if now.graph_bytes >= lacking:
        return "drop the CUDA graphs that you no longer launch: each keeps the memory it used while captured."
    needed = now.live_bytes + now.graph_bytes + size
    if now.limit_bytes and now.limit_bytes < needed <= now.held_bytes + now.device_free_bytes:
        return (
            f"raise the limit (limit=, set_limit or CUPY_GPU_MEMORY_LIMIT) above {format_bytes(needed)}: "
            "the device has room."
        )
    if now.cached_bytes >= lacking and now.backend == "malloc":
        return "use the vmm backend: there is enough cached memory, in pieces that the malloc backend cannot join."
    if now.outside_bytes - min(_USUAL_OUTSIDE_BYTES, now.device_total_bytes // 10) >= lacking and (
        not now.limit_bytes or needed <= now.limit_bytes
    ):
        return (
            "free the memory held outside the pool: nvidia-smi lists other processes, and another library in this "
            "one may have a cache to empty, as with torch.cuda.empty_cache()."
        )
    if now.cached_bytes >= lacking and now.cached_bytes > now.held_bytes // 10:
        return (
            "copy or drop the small arrays that have outlived their neighbours: there is enough cached memory, "
            "but in chunks that live blocks still occupy in part."
        )
    return _advice_on_arrays(now, size, lacking)


def _advice_on_arrays(now: Snapshot, size: int, lacking: int) -> str:
    if now.live_bytes < lacking:
        return f"work on this array in pieces, or in a smaller dtype: {format_bytes(size)} would not fit even alone."
    advice = (
        f"hold {format_bytes(lacking)} less at this point: del the arrays you are done with, or use smaller batches."
    )
    if not any(block.site for block in now.blocks):
        return f"{advice} `cupool run` names the lines that allocated them."
    most = now.by_site()[0]
    return (
        f"{advice} The most, {format_bytes(most.bytes)} in {plural(most.blocks, 'block')}, "
        f"comes from {printable(most.site, 200)}."
    )


def _is_capturing() -> bool:
    stream = binding.module().cuda.get_current_stream()
    # Another owner's handle may be dead, and the driver does not check.
    return binding.stream_lasts(stream) and stream.ptr > 1 and bool(stream.is_capturing())
