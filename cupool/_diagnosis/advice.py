"""What is most likely to help after a request has been refused. `array_advice` has the part on arrays."""

import math
import os
from collections import Counter

from cupool._diagnosis import array_advice, call_sites
from cupool._diagnosis.holders.model import Cause
from cupool._diagnosis.places import origin
from cupool._diagnosis.refusal import Refusal, Work
from cupool._diagnosis.snapshot import BlockList, Snapshot
from cupool._util.sizes import format_bytes
from cupool._util.text import plural

# About what a context and CuPy's kernels take. Less than this outside the pool is nobody's fault.
_USUAL_OUTSIDE_BYTES = 600 << 20
_FEWEST_STEPS = 5
_MARGIN = 1.25  # of a suggested limit or overflow budget over the need
_OVERFLOW_SPARE_BYTES = 256 << 20  # the most that an overflowing pool leaves free on the device
_LARGE_SHARE = 0.25  # of the live bytes


def advise(now: Snapshot, refusal: Refusal, work: Work) -> str:
    lacking = refusal.lacking(now)
    if refusal.restoring:
        return (
            f"make room on the device before {work.line.place}, and restore again. Nothing is lost: "
            f"{format_bytes(now.host_bytes)} stays in host memory, where it can be used, more slowly."
        )
    if refusal.size > now.device_total_bytes and now.backend != "managed":
        return array_advice.on_huge_request(refusal, work) + _on_other_gpus(refusal)
    # A leak that is a large part of the memory comes first: any other remedy would only put the error off.
    return (
        array_advice.on_waste(now, work, max(lacking, _LARGE_SHARE * now.live_bytes))
        or _on_the_pool(now, refusal, work)
        or array_advice.on_waste(now, work, lacking)
        or array_advice.on_needed_arrays(now, refusal, work) + _on_other_gpus(refusal)
    )


def growth(blocks: BlockList) -> str:
    """A line on the stack that holds most, if every pass through it has left a block behind."""
    sizes: Counter[int] = Counter()
    counts: Counter[int] = Counter()
    for block in blocks:
        sizes[block.site] += block.size
        counts[block.site] += 1
    for stack, size in sizes.most_common():
        if size < _LARGE_SHARE * sizes.total():
            break
        finished_passes = call_sites.passes(stack) - 1  # the last may be the one that failed
        if counts[stack] >= finished_passes >= _FEWEST_STEPS and call_sites.name(stack):
            place = origin(call_sites.name(stack), call_sites.callers(stack))
            amount = f"{format_bytes(size)} in {plural(counts[stack], 'block')}"
            return f"One line has left memory behind every time it ran, {amount} so far: {place}"
    return ""


def on_overflow(now: Snapshot, refusal: Refusal) -> str:
    """A line with a budget of host memory that would have served the request, if there is one."""
    needed = now.host_bytes + refusal.lacking(now)
    if now.backend != "vmm" or refusal.restoring or needed + _OVERFLOW_SPARE_BYTES <= refusal.overflow_budget:
        return ""
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return ""
    budget = f"{math.ceil((_MARGIN * needed + _OVERFLOW_SPARE_BYTES) / 2**30)}GiB"
    if refusal.overflow_budget:
        start = f"The overflow budget of {format_bytes(refusal.overflow_budget)} is too small"
        instruction = refusal.launch.change("overflow", budget)
    else:
        start = "Host memory could hold what does not fit, though the job would be slower"
        instruction = refusal.launch.set("overflow", budget)
    return f"{start}: {instruction}. That covers this request, and later ones may need more."


def _on_the_pool(now: Snapshot, refusal: Refusal, work: Work) -> str:
    """Advice on whatever, other than the program's arrays, would alone make room."""
    lacking = refusal.lacking(now)
    needed = now.live_bytes - now.host_bytes + now.graph_bytes + refusal.earlier_pool_bytes + refusal.size
    room = now.held_bytes + refusal.earlier_pool_bytes + now.device_free_bytes
    within_limit = not now.limit_bytes or needed <= now.limit_bytes
    # Then the bytes are there, and the pool only could not join them up.
    fits = needed <= room and within_limit and now.cached_bytes > 0
    outside = now.outside_bytes - min(_USUAL_OUTSIDE_BYTES, now.device_total_bytes // 10)

    if now.graph_bytes >= max(lacking, _LARGE_SHARE * now.live_bytes):
        return _on_graphs(now)
    if fits and refusal.capturing:
        return (
            f"make the array of {work.line.place} before the graph capture begins. There is enough cached memory, but "
            "the pool would have to wait for the GPU to reuse it, which a capture forbids."
        )
    if now.compactable_bytes >= lacking and not refusal.compacts and not refusal.capturing:
        return _on_compaction(now, refusal)
    if _kept_plan_bytes(now, work) >= lacking:
        return (
            f"call `cupy.fft.config.get_plan_cache().clear()` before {work.line.place}, in each thread that runs FFTs, "
            f"unless a CUDA graph still uses their plans. The plans hold {format_bytes(_kept_plan_bytes(now, work))}, "
            "and cupool could not be sure that it was safe to drop them."
        )
    if now.graph_bytes >= lacking:
        return _on_graphs(now)
    if not within_limit and needed <= room:
        return _on_the_limit(refusal, needed, room)
    if fits and refusal.vmm_was_declined:
        return _on_vmm(now, refusal)
    if outside >= lacking and within_limit:
        return (
            f"free some of the {format_bytes(now.outside_bytes)} that is held outside the pool. nvidia-smi lists the "
            "other processes on this GPU. Another library in this process may have a cache to empty, as with "
            "torch.cuda.empty_cache()."
        )
    if fits and now.cached_bytes > now.held_bytes // 10:
        return (
            f"before {work.line.place}, delete the small arrays that you no longer need, or replace them with copies. "
            "There is enough cached memory, but it lies in gaps between live arrays."
        )
    return ""


def _kept_plan_bytes(now: Snapshot, work: Work) -> int:
    """Without the plan that the failed call was using."""
    plans = [holder for holder in now.holders if holder.cause == Cause.FFT_PLANS]
    return sum(holder.bytes - sum(work.temporaries.get(address, 0) for address in holder.addresses) for holder in plans)


def _on_graphs(now: Snapshot) -> str:
    return (
        "drop the CUDA graphs that you no longer launch, or capture those that never run at the same time inside one "
        "`with cupool.SharedScratch():` block, so that they share their memory. Each graph keeps the temporary arrays "
        f"of its capture, {format_bytes(now.graph_bytes)} in all."
    )


def _on_compaction(now: Snapshot, refusal: Refusal) -> str:
    threads = " On Dask, that means one thread for each worker." if refusal.on_dask else ""
    return (
        f"{refusal.launch.set('compact', 'always')}. The pool can then move live arrays together, which would free "
        f"{format_bytes(now.compactable_bytes)}. By setting it, you promise that no other thread or library uses the "
        f"GPU while an allocation is short of memory.{threads}"
    )


def _on_the_limit(refusal: Refusal, needed: int, room: int) -> str:
    mebibytes = math.ceil(min(_MARGIN * needed, room) / 2**20)
    instruction = f"pass `size={mebibytes} * 2**20` in your call of `set_limit`"
    if refusal.limit_is_option:
        instruction = refusal.launch.change("limit", f"{mebibytes}MiB")
    return f"raise the limit above {format_bytes(needed)}, since the device has room: {instruction}."


def _on_vmm(now: Snapshot, refusal: Refusal) -> str:
    reason = f"The pool has {format_bytes(now.cached_bytes)} cached, in pieces that only the vmm backend can join."
    if not refusal.under_mpi:
        return f"{refusal.launch.change('backend', 'vmm')}. {reason}"
    return (
        "if all your MPI messages are host arrays, or are made inside `with cupool.ipc_memory():`, "
        f"{refusal.launch.set('backend', 'vmm')}. {reason} It is not safe for other messages, which MPI may fail to "
        "send: in that case, keep fewer arrays alive."
    )


def _on_other_gpus(refusal: Refusal) -> str:
    """A sentence to add. Under MPI and Dask, the other GPUs are those of other ranks and workers."""
    roomy = [gpu for gpu in refusal.other_gpus if gpu.room >= refusal.size]
    if not roomy or refusal.under_mpi or refusal.on_dask:
        return ""
    gpu = max(roomy, key=lambda gpu: gpu.room)
    room = format_bytes(gpu.room)
    state = f"It has {room} free" if gpu.in_use else f"It has {room}, and this process is not using it"
    return f" Or move some of the work to gpu{gpu.id}, inside `with cupy.cuda.Device({gpu.id}):`. {state}."
