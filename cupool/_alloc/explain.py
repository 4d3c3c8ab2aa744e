"""Gathers what only the allocator knows for a snapshot or an out-of-memory error, and hands it to diagnosis."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cupool._alloc import mpi
from cupool._alloc.options import Options
from cupool._alloc.pinned_use import pinned_counters
from cupool._cupy import binding, watch
from cupool._diagnosis import launch, oom, snapshot
from cupool._diagnosis.refusal import OtherGpu, Refusal
from cupool._diagnosis.subject import Subject
from cupool._native import active_devices, check, ffi, lib


def take_snapshot(pool: Subject, *, holders: bool) -> snapshot.Snapshot:
    return snapshot.with_blocks(_totals(pool), pool, holders=holders)


def out_of_memory(pool: Subject, size: int, note: str = "", *, restoring: bool = False) -> Exception:
    """`note` says why compaction or overflow did not help. `restoring` means that `size` bytes stay on the host."""
    lib.cp_record_failure()
    error: Exception = binding.module().cuda.memory.OutOfMemoryError(size, pool.total_bytes(), pool.get_limit())
    with contextlib.suppress(Exception):  # the caller must get this error even if the account cannot be made
        oom.add_account(error, pool, _totals(pool), _refusal(pool, size, note, restoring))
    return error


def _totals(pool: Subject) -> snapshot.Snapshot:
    pinned = pinned_counters()
    return snapshot.totals(pool, sum(each.held_bytes for each in pinned), sum(each.live_bytes for each in pinned))


def _refusal(pool: Subject, size: int, note: str, restoring: bool) -> Refusal:
    options = pool._pool._options
    under_mpi = mpi.choose_backend(Options("auto")).backend == "malloc"
    declined = pool.backend == "malloc" and (under_mpi or options.backend == "malloc")
    return Refusal(
        size,
        note,
        restoring=restoring,
        capturing=_is_capturing(),
        earlier_pool_bytes=pool._pool._predecessors.held_bytes(pool.id),
        overflow_budget=options.overflow,
        compacts=options.compact == "always",
        limit_is_option=bool(options.limit_fraction) or options.limit == pool.get_limit(),
        vmm_was_declined=declined and bool(_describe(pool.id).vmm),
        under_mpi=under_mpi,
        launch=launch.current(installed=binding.module().get_default_memory_pool() is pool._pool),
        on_dask=launch.dask_worker() is not None,
        other_gpus=tuple(_other_gpus(pool)),
    )


def _is_capturing() -> bool:
    stream = binding.module().cuda.get_current_stream()
    # Another owner's handle may be dead, and the driver does not check.
    return watch.stream_lasts(stream) and stream.ptr > 1 and bool(stream.is_capturing())


def _other_gpus(pool: Subject) -> Iterator[OtherGpu]:
    """It makes no context, which would take memory on a GPU that may be someone else's."""
    runtime = binding.module().cuda.runtime
    for device in range(runtime.getDeviceCount()):
        if device == pool.id:
            continue
        with contextlib.suppress(RuntimeError):  # a GPU that has failed is of no help
            if device in pool._pool._handles():
                yield OtherGpu(device, pool._pool.device(device)._survey().available_bytes, in_use=True)
            elif device in active_devices():
                with binding.on_device(device):
                    free = runtime.memGetInfo()[0]
                yield OtherGpu(device, free, in_use=True)
            else:
                yield OtherGpu(device, _describe(device).total_bytes, in_use=False)


def _describe(device: int) -> Any:
    info = ffi.new("cp_device_info *")
    check(lib.cp_device_describe(device, info))
    return info
