"""What overflow and offloading assume of chunks that are located on the host."""

import cupy
import numpy

from cupool._util.sizes import format_bytes
from cupool.cli._doctor.checks import data, driver
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import MIB, PAGE, expect_equal, expect_stored
from cupool.cli._doctor.checks.errors import expect
from cupool.cli._doctor.checks.rig import Rig, capturing, new_stream
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
PROBE_BYTES = 4096  # as in the core


@CHECKS.add(Feature.HOST, "Host memory can stand in for GPU memory, and takes none of it", "cuMemCreate")
def host_chunk(rig: Rig) -> None:
    chunks, size = rig.chunks, 64 * MIB
    address = chunks.reserve(size)
    free = driver.memory_info()[0]
    chunks.map(address, chunks.create(size, on_host=True))
    taken = free - driver.memory_info()[0]
    rig.note("NUMA node", chunks.properties(on_host=True).location.id)
    last_page = address + size - PAGE
    expect_stored(last_page, data.scramble(last_page, PAGE), "the host memory")
    if not driver.attribute(driver.ATTRIBUTE_INTEGRATED):  # there, host and device share their memory
        # Any other amount is the doing of another program.
        expect(not size <= taken <= size + 2 * PAGE, f"it took {format_bytes(taken)} from the GPU")


def _copy_in_within_and_out(first: int, second: int, stream: int) -> None:
    written = data.pattern(PROBE_BYTES)
    read = numpy.zeros((2, written.size), written.dtype)
    driver.call("cuMemcpyHtoDAsync_v2", first, written.ctypes.data, PROBE_BYTES, stream)
    driver.call("cuMemcpyDtoDAsync_v2", second, first, PROBE_BYTES, stream)
    for row, address in zip(read, (first, second), strict=True):
        driver.call("cuMemcpyDtoHAsync_v2", row.ctypes.data, address, PROBE_BYTES, stream)
    driver.call("cuStreamSynchronize", stream)
    expect_equal(read, written, "small copies where host memory meets GPU memory")


def _probe(rig: Rig) -> None:
    """The copies that the core makes before it first uses the host: within a host chunk, and across its end."""
    with driver.entered(rig.context):
        start = rig.chunks.span(True, False)
        across = start + PAGE - PROBE_BYTES // 2
        stream = driver.ask("cuStreamCreate", driver.STREAM_NON_BLOCKING)
        try:
            for first, second in ((start, start + PROBE_BYTES), (across, start), (start, across)):
                _copy_in_within_and_out(first, second, stream)
        finally:
            driver.call("cuStreamDestroy_v2", stream)


@CHECKS.add(
    Feature.HOST,
    "cupool's own test of host memory passes, even during a capture",
    *("cuStreamCreate", "cuStreamSynchronize", "cuStreamDestroy"),
    *("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"),
)
def host_probe(rig: Rig) -> None:
    rig.chunks.span(True)  # finds out whether there are such chunks
    busy, capturer = new_stream(), cupy.cuda.Stream()
    work = rig.late_work(busy)
    _probe(rig)
    rig.note("it waits for other streams", bool(work.any()))
    busy.synchronize()
    with capturing(capturer, cupy.cuda.runtime.streamCaptureModeGlobal):
        rig.stall(capturer)
        _probe(rig)
