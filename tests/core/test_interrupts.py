"""Ctrl-C reaches the program, whichever of the pool's clean-up code it lands in."""

import weakref

import pytest
from blocks import K, M
from interrupts import interrupted, interrupted_at_each_step

import cupool
from cupool._cupy.interrupts import finalizer

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def test_during_a_miss_on_an_explicit_stream(cupy, sim):
    pool, blocks = cupool.MemoryPool(), []
    with cupy.cuda.Stream():
        blocks.append(pool.malloc(K))
        assert interrupted_at_each_step(lambda: blocks.append(pool.malloc(8 * M))) > 1


def test_during_a_free_on_another_stream(cupy, sim):
    pool = cupool.MemoryPool()
    blocks = [pool.malloc(K)]
    with cupy.cuda.Stream():
        interrupted(blocks.clear)
    assert pool.used_bytes() == 0


def test_when_a_pool_or_its_device_dies(sim):
    pools = [cupool.MemoryPool().device(0)]
    interrupted(pools.clear)


def test_when_the_pool_drops_a_stream_that_has_a_finalizer(cupy, sim):
    pools, ran = [cupool.MemoryPool()], []
    with cupy.cuda.Stream() as stream:
        blocks = [pools[0].malloc(K)]
        blocks.clear()
    weakref.finalize(stream, ran.append, True)
    del stream
    interrupted(pools.clear)
    assert ran


def test_in_a_memory_hook(cupy, sim):
    pool, seen = cupool.MemoryPool(), []

    class Hook(cupy.cuda.MemoryHook):
        name = "Hook"

        def free_preprocess(self, **details):
            seen.append("before")

        def free_postprocess(self, **details):
            seen.append("after")

    blocks = [pool.malloc(K)]
    with Hook():
        interrupted(blocks.clear)
    assert seen == ["before", "after"] and pool.used_bytes() == 0


def test_in_the_check_of_a_guarded_block(sim, monkeypatch):
    monkeypatch.setenv("CUPOOL_DEBUG", "1")
    pool = cupool.MemoryPool()
    blocks = [pool.malloc(K)]
    interrupted(blocks.clear)
    assert pool.used_bytes() == 0


def test_when_a_capturing_stream_dies(cupy, sim):
    pool = cupool.MemoryPool()
    streams = [cupy.cuda.Stream(non_blocking=True)]
    streams[0].begin_capture()
    interrupted(streams.clear)
    pool.malloc(8 * M)
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_interrupted_finalizer_finishes_first(kind):
    runs = []

    class Owner:
        @finalizer
        def __del__(self):
            runs.append("began")
            if len(runs) == 1:
                raise kind
            runs.append("ended")

    with pytest.raises(kind):
        Owner()
        for _ in range(100):
            pass
    assert runs == ["began", "began", "ended"]
