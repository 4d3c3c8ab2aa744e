"""Kernels that reach one chunk through two addresses."""

import cupy
import numpy as np
import pytest
from blocks import stream

from cupool.cli._doctor.checks import driver
from cupool.cli._doctor.checks.chunks import Chunks
from cupool.cli._doctor.checks.data import PAGE

COUNT = PAGE // 8  # of doubles


@pytest.fixture
def chunks(sim):
    made = Chunks()
    yield made
    sim.drain()
    made.close()


def pages_at(address, pages):
    memory = cupy.cuda.UnownedMemory(address, pages * PAGE, None, 0)
    return cupy.ndarray((pages, COUNT), "f8", cupy.cuda.MemoryPointer(memory, 0))


def mapped(chunks, handle, pages=1):
    """The chunk as an array at a new address, with a row for each page."""
    address = chunks.reserve(pages * PAGE)
    chunks.map(address, handle)
    return pages_at(address, pages)


def double(array, out):
    cupy.add(array, array, out=out)


def test_a_kernel_reads_through_one_alias_what_an_earlier_one_wrote_through_another(chunks):
    handle = chunks.create()
    home, alias = mapped(chunks, handle), mapped(chunks, handle)
    home.set(np.ones((1, COUNT)))
    for array in (home, alias, home, alias):
        double(array, array)
    assert (home.get() == 16).all()


@pytest.mark.parametrize(("ordered", "expected"), [(True, 2), (False, 4)])
def test_a_kernel_on_an_alias_overtakes_one_that_it_is_not_ordered_after(sim, chunks, ordered, expected):
    handle, reader, writer = chunks.create(), stream(), stream()
    home, alias, result = mapped(chunks, handle), mapped(chunks, handle), mapped(chunks, chunks.create())
    home.set(np.ones((1, COUNT)))
    sim.drain()
    with reader:
        double(home, result)
    if ordered:
        writer.wait_event(reader.record())
    with writer:
        double(alias, alias)
    writer.synchronize()
    assert (result.get(reader) == expected).all()


def test_a_graphs_kernel_reaches_only_those_pages_of_a_new_chunk_that_were_copied(sim, chunks):
    old, new = chunks.create(2 * PAGE), chunks.create(2 * PAGE)
    home, alias, spare = (mapped(chunks, handle, 2) for handle in (old, old, new))
    with stream() as own:
        home.set(np.ones((2, COUNT)))
        own.begin_capture()
        for page in alias:
            double(page, page)
        graph = own.end_capture()
        spare.data.copy_from_device_async(home.data, PAGE, own)
        own.synchronize()
        chunks.unmap(alias.data.ptr)
        chunks.map(alias.data.ptr, new)
        graph.launch()
    sim.drain()
    [violation] = sim.violations()
    assert f"{alias.data.ptr + PAGE:#x}" in violation and "now holds other memory" in violation
    assert (spare[0].get() == 2).all()


def test_a_kernel_can_read_more_aliases_than_linux_lets_a_process_map(chunks):
    count, handle = 66_000, chunks.create()
    mapped(chunks, handle).fill(1)
    start = chunks.reserve(count * PAGE)
    for page in range(count):
        driver.call("cuMemMap", start + page * PAGE, PAGE, 0, handle, 0)
    chunks.grant(start, count * PAGE, chunks.access(on_host=False))
    total = pages_at(start, count)[:, 0].sum().item()
    driver.call("cuMemUnmap", start, count * PAGE)
    assert total == count
