"""What the vmm backend assumes of chunks, and of the aliases that make up its lanes."""

import itertools
import time
from ctypes import byref

from cupool._util.sizes import format_bytes
from cupool.cli._doctor.checks import data, driver, kernels
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.chunks import Chunks
from cupool.cli._doctor.checks.data import MIB, PAGE, expect_equal, expect_stored
from cupool.cli._doctor.checks.errors import InconclusiveError, RefutedError, UnavailableError, expect
from cupool.cli._doctor.checks.rig import Rig, eventually, fill, new_stream, require_pending
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
SLOW_CHECKS = Checklist()

# The core's own bounds.
MOST_ALIASES = 32_768
MOST_LANES = 1024
CHUNKS_PER_DEVICE = 768

_LEAST_MAPPINGS = 2 * CHUNKS_PER_DEVICE  # a full device, with each chunk at home and in one lane
_MAPPING_SECONDS = 5.0
_COUNTED_BYTES = 128 * MIB  # far more than page tables take
_COUNTING_TRIES = 3  # another program may allocate or free meanwhile


@CHECKS.add(
    Feature.VMM,
    "Large address ranges can be reserved, and memory can be mapped in any of them",
    *("cuMemGetAllocationGranularity", "cuMemAddressReserve", "cuMemAddressFree"),
)
def reservations(rig: Rig) -> None:
    chunks, total = rig.chunks, driver.memory_info()[1] // PAGE * PAGE
    granularity = driver.ask("cuMemGetAllocationGranularity", byref(chunks.properties(on_host=False)), 0)
    rig.note("page size", format_bytes(granularity))
    rig.note("the memory is made ready for GPUDirect RDMA", chunks.rdma)
    ranges = {chunks.reserve(size): size for size in (PAGE, 64 * MIB, 1024 * MIB)}
    for size in (2 * total, 4 * total):  # the most that a home segment and a lane ask for
        try:
            ranges[chunks.reserve(size)] = size
        except driver.CallError:  # WSL and Jetson have few addresses, and the core then asks for less
            break
    rig.note("largest range", format_bytes(max(ranges.values())))
    for start, following in itertools.pairwise(sorted(ranges)):
        expect(start + ranges[start] <= following, "two ranges overlap")
    expect(not any(start % PAGE for start in ranges), "a range is not aligned as it was asked to be")

    last_pages = [start + size - PAGE for start, size in ranges.items()]
    handle = chunks.create()
    for address in last_pages:
        chunks.map(address, handle)
    words = data.scramble(last_pages[0], PAGE)
    chunks.unmap(last_pages[0])
    chunks.unreserve(last_pages[0])
    for address in last_pages[1:]:
        expect_stored(address, words, "memory whose first range has been freed")


@CHECKS.add(Feature.VMM, "Memory that is mapped at two addresses shows the same data at both", "cuMemMap")
def aliases(rig: Rig) -> None:
    """In stream order, and across streams after an event: the two ways in which a block's bytes pass to the next."""
    kernels.require_results()
    (alias, (home,)), plain, event = rig.chunks.lane(False), rig.plain(PAGE), rig.event()
    size = PAGE // 16  # small enough to stay in the caches, where a stale copy would be
    streams = new_stream(), new_stream()
    words = data.scramble(home, size)
    with streams[0]:
        rig.stall(streams[0])  # so that the work runs back to back
        for address, other in [(home, alias), (alias, home)] * 10:
            kernels.add(address, size, 1)
            kernels.add(other, size, 1)
            driver.call("cuMemcpyDtoDAsync_v2", plain, address, size, streams[0].ptr)
            kernels.add(plain, size, 1)
            driver.call("cuMemcpyDtoDAsync_v2", other, plain, size, streams[0].ptr)
    streams[0].synchronize()
    expect_stored(home, words + 60, "kernels and copies that take turns at the two addresses")

    rig.stall(streams[0])
    for address, stream, following in [(home, *streams), (alias, *streams[::-1])] * 10:
        with stream:
            kernels.add(address, size, 1)
        driver.call("cuEventRecord", event, stream.ptr)
        driver.call("cuStreamWaitEvent", following.ptr, event, 0)
    driver.call("cuCtxSynchronize")
    expect_stored(alias, words + 80, "two streams that take turns at the two addresses")


@CHECKS.add(Feature.VMM, "Memory can get a second address while a kernel is using it", "cuMemMap", "cuMemSetAccess")
def map_under_a_kernel(rig: Rig) -> None:
    chunks, stream = rig.chunks, new_stream()
    home, handle = chunks.reserve(2 * PAGE), chunks.create()
    alias = home + PAGE  # so this also continues a range that is in use, as a growing lane does
    chunks.map(home, handle)
    words = data.scramble(home, PAGE)
    work = rig.running_work(stream, home, PAGE)
    fill(home, PAGE // 2, 1, stream)
    require_pending(work)
    chunks.map(alias, handle)
    rig.note("mapping waits for the kernel", bool(work.any()))
    fill(alias, PAGE // 4, 2, stream)
    stream.synchronize()
    words[: words.size // 2] = 0x01010101
    words[: words.size // 4] = 0x02020202
    expect_stored(alias, words, "the second address")


@CHECKS.add(Feature.VMM, "One address can be unmapped while a kernel uses the memory at another", "cuMemUnmap")
def unmap_under_a_kernel(rig: Rig) -> None:
    """A lane is evicted, its addresses are used again, and the chunk next to the one in use is released."""
    chunks, stream = rig.chunks, new_stream()
    handle, neighbour = chunks.create(), chunks.create()
    home, alias = chunks.side_by_side([handle, neighbour]), chunks.side_by_side([handle])
    words = data.scramble(alias, PAGE)
    work = rig.running_work(stream, home, PAGE)
    require_pending(work)
    chunks.unmap(alias)
    chunks.unmap(home + PAGE)
    chunks.release(neighbour)
    chunks.map(alias, chunks.create())
    fill(alias, PAGE, 1, stream)
    stream.synchronize()
    expect_stored(home, words, "the kernel's memory")


@CHECKS.add(Feature.VMM, "New memory can be mapped while the GPU is busy", "cuMemCreate", "cuMemSetAccess")
def map_while_busy(rig: Rig) -> None:
    chunks, stream, count = rig.chunks, new_stream(), 32
    start = chunks.reserve(count * PAGE)
    chunks.retries = 0
    peeks = []
    for value, address in enumerate(range(start, start + count * PAGE, PAGE), 1):
        kernels.spin(stream, rig.stall_seconds / 10)
        chunks.map(address, chunks.create())
        fill(address, PAGE, value, stream)
        peeks.append(rig.peek(address, stream))
    stream.synchronize()
    rig.note("times that the driver asked to wait and retry", f"{chunks.retries} in {count} mappings")
    for value, peek in enumerate(peeks, 1):
        expect_equal(peek, value, f"mapping {value}")


def _count_memory(chunks: Chunks) -> None:
    """The steps that are compared are each a whole chunk, or nothing. So half a chunk divides them."""
    size, before = _COUNTED_BYTES, driver.memory_info()[0]

    def taken() -> int:
        return round((before - driver.memory_info()[0]) / size)

    handle, home, alias = chunks.create(size), chunks.reserve(size), chunks.reserve(size)
    chunks.map(home, handle)
    words = data.scramble(home, PAGE)
    if taken() != 1:
        raise UnavailableError("the GPU's free memory does not follow this program's allocations")
    chunks.map(alias, handle)
    expect(taken() == 1, "the second address took memory too")
    chunks.unmap(home)
    expect(taken() == 1, "the memory came back while it was still mapped at its second address")
    expect_stored(alias, words, "the second address, after the first was unmapped")
    chunks.unmap(alias)
    chunks.release(handle)
    expect(eventually(lambda: taken() <= 0, 0.2), "the memory did not come back")


@CHECKS.add(
    Feature.VMM,
    "A second address takes no memory, and the memory comes back after its last address is unmapped",
    *("cuMemUnmap", "cuMemRelease", "cuMemGetInfo"),
)
def memory_returns(rig: Rig) -> None:
    if driver.attribute(driver.ATTRIBUTE_INTEGRATED):
        raise UnavailableError("this GPU shares the host's memory, so its free memory changes all the time")
    for _ in range(_COUNTING_TRIES - 1):
        try:
            return _count_memory(rig.chunks)
        except (RefutedError, UnavailableError):
            rig.chunks.close()
    _count_memory(rig.chunks)


def _is_out_of_mappings(error: driver.CallError) -> bool:
    """These are the answers at which the core evicts its idle lanes and tries again."""
    return error.result in (driver.OUT_OF_MEMORY, driver.NOT_READY)


@SLOW_CHECKS.add(Feature.VMM, "The driver allows as many mappings as cupool needs", "cuMemMap", "cuMemSetAccess")
def mapping_count(rig: Rig) -> None:
    """Makes lanes up to the core's own bound, until the driver refuses or the time is up."""
    chunks, width = rig.chunks, MOST_ALIASES // MOST_LANES
    handles = [chunks.create() for _ in range(width)]
    last_page = (width - 1) * PAGE
    words = data.scramble(chunks.side_by_side(handles) + last_page, PAGE)
    lanes: list[int] = []
    start, refusal = time.monotonic(), None
    try:
        while len(lanes) < MOST_LANES and time.monotonic() - start < _MAPPING_SECONDS:
            lanes.append(chunks.side_by_side(handles))
    except driver.CallError as error:
        if not _is_out_of_mappings(error):
            raise
        refusal = error
    count, seconds = len(lanes) * width, time.monotonic() - start
    ending = "then the driver refused" if refusal else "then the time was up"
    rig.note(
        "mappings made", f"{count:,} in {seconds:.1f} s, {ending if count < MOST_ALIASES else 'all that cupool uses'}"
    )
    if count < _LEAST_MAPPINGS:
        expect(not refusal, f"cupool needs {_LEAST_MAPPINGS:,} to fill a GPU, and {refusal}")
        raise InconclusiveError(f"the driver was too slow to make the {_LEAST_MAPPINGS:,} that fill a GPU")
    if refusal:
        for lane in lanes[: len(lanes) // 2]:
            for index in range(width):
                chunks.unmap(lane + index * PAGE)
            chunks.unreserve(lane)
        try:
            lanes.append(chunks.side_by_side(handles))
        except driver.CallError as error:
            raise RefutedError(f"even after half of them were unmapped, {error}") from error
    expect_stored(lanes[-1] + last_page, words, "the last mapping")
