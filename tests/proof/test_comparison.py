"""Whatever is right on CuPy's pool is right on cupool: its data, the driver's rules, its fit, and no hang or leak.

The programs avoid what tests/safety/test_differences.py shows. A trim may always wait, and so may an allocation on
a GPU without ample room, since the two pools do not run short at the same moments.
"""

import ctypes
import functools

import cupy
import pytest
from cupy.cuda import runtime
from proof.comparison import DEVICES, SETUP, SloppyProgram, cupys_pools, differences, run_on_cupys_pool
from proof.program import DRIVER
from proof.steps import EXAMPLES, scripts, shrink

import cupool
from cupool._diagnosis import oom

LENGTH = 40
# A deadlock in C never returns to the interpreter, where a signal's handler would run.
pytestmark = pytest.mark.timeout(max(600, EXAMPLES), method="thread")


def cupools(backend):
    return cupool.MemoryPool(backend), cupool.PinnedMemoryPool()


def compare(script, fullness, make_pools):
    theirs, room = run_on_cupys_pool(script, fullness)
    return [] if theirs.faults else differences(script, make_pools, theirs, room)


@pytest.mark.parametrize("fullness", ["roomy", "full", "short"])
def test_what_works_on_cupys_pool_works_on_cupool(sim, fullness, monkeypatch):
    monkeypatch.setattr(oom, "add_account", lambda *_: None)  # its look at who holds the arrays is slow, and unread
    were_fair, unlucky = [], 0
    for script in scripts(fullness, SloppyProgram, SETUP, count=50, length=LENGTH):
        theirs, room = run_on_cupys_pool(script, fullness)
        were_fair.append(not theirs.faults)
        for backend in () if theirs.faults else ("vmm", "malloc"):
            make_pools = functools.partial(cupools, backend)
            found = differences(script, make_pools, theirs, room)
            if backend == "malloc" and len(found) == 1 and found[0].startswith("out of memory"):
                unlucky += 1
            elif found:
                find = functools.partial(compare, fullness=fullness, make_pools=make_pools)
                script = shrink(script, find)
                pytest.fail("\n".join([f"on {backend}:", *(find(script) or found), str(script)]), pytrace=False)
    # Two best-fit pools of plain chunks place blocks differently, and now and then one of them pins a larger chunk.
    assert unlucky <= 1 + len(were_fair) // 100
    # A shortage during a capture makes CuPy's pool release the graph's own temporaries.
    assert sum(were_fair) >= len(were_fair) * (1 if fullness == "roomy" else 0.8)


class Wrapped:
    """CuPy's pool, for a subclass to add one fault to."""

    def __init__(self):
        self.pool = cupy.cuda.MemoryPool()

    def __getattr__(self, name):
        return getattr(self.pool, name)


class SharesAmongStreams(Wrapped):
    def malloc(self, size):
        with cupy.cuda.Stream.null:
            return self.pool.malloc(size)


class WaitsForTheGpu(Wrapped):
    def malloc(self, size):
        runtime.free(runtime.malloc(1))
        return self.pool.malloc(size)


class AsksForMore(Wrapped):
    def malloc(self, size):
        return self.pool.malloc(size * 2)


class NeverTrims(Wrapped):
    def free_all_blocks(self, stream=None):
        pass

    def __del__(self):
        for device in DEVICES:  # for the sake of later tests
            with cupy.cuda.Device(device):
                self.pool.free_all_blocks()


class CallsCudaInAFree(Wrapped):
    class Owner:
        def __init__(self, pointer):
            self.pointer = pointer

        def __del__(self):
            DRIVER.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))

    def malloc(self, size):
        pointer = self.pool.malloc(size)
        return cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(pointer.ptr, size, self.Owner(pointer), pointer.device_id), 0
        )


@pytest.mark.parametrize(
    ("faulty", "fullness", "symptom"),
    [
        (SharesAmongStreams, "roomy", "a read of"),
        (WaitsForTheGpu, "roomy", "a hang"),
        (AsksForMore, "short", "out of memory"),
        (NeverTrims, "roomy", "a leak"),
        (CallsCudaInAFree, "roomy", "called from a host callback"),
    ],
)
def test_the_comparison_finds_each_kind_of_fault(sim, faulty, fullness, symptom):
    def shows_it(script):
        return any(symptom in found for found in compare(script, fullness, lambda: (faulty(), cupys_pools()[1])))

    assert any(map(shows_it, scripts(fullness, SloppyProgram, SETUP, count=100, length=LENGTH)))
