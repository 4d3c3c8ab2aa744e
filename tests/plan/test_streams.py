"""All the kinds of pool at once, used at random on lazy streams, over cupool and over CuPy's own pool."""

import gc
import random

import pytest

from cupool.plan import Arena, BlobPool, BufferPool, PoolSet, Slot, Workspace, plan_offsets, planned

SIZE, STEPS = 4096, 200


@pytest.fixture(params=["cupool", "cupy"])
def allocator(request, pool, cupy):
    allocator = pool if request.param == "cupool" else cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(allocator.malloc)
    yield allocator
    gc.collect()
    allocator.free_all_blocks()  # or what CuPy's pool has cached would stay for later tests


@pytest.mark.parametrize("seed", range(3))
def test_no_user_of_memory_overtakes_the_last(sim, pool, allocator, cupy, streams, fill, copied, seed):
    rng, expected, seen = random.Random(seed), [], cupy.empty((2 * STEPS, SIZE), "u1")

    def read(array, value):
        copied(array[:SIZE], seen[len(expected)])
        expected.append({value})

    def work(array):
        value = rng.randrange(1, 256)
        read(fill(array, value), value)
        if allocator is pool and rng.random() < 0.3:
            guest = rng.choice(streams)
            guest.wait_event(cupy.cuda.get_current_stream().record())
            pool.record_stream(array, guest)
            with guest:
                read(array, value)

    def within(context, take=lambda memory: memory["a"]):
        with context as memory:
            work(take(memory))

    class Operator:
        slots = (Slot("a", SIZE),)

        def run(self, scratch):
            work(scratch["a"])

    plan, operator = plan_offsets([("a", 0, 1, SIZE)]), Operator()
    arena, blobs, pools, workspace = Arena(plan), BlobPool(plan), PoolSet(plan, count=2), Workspace(operator, count=2)
    buffers = [BufferPool(), BufferPool(regrow=True), BufferPool(stream=streams[0])]
    steps = [
        lambda: work(arena["a"]),
        lambda: within(arena),
        lambda: within(blobs.acquire()),
        lambda: within(pools.acquire()),
        lambda: workspace.run(operator),
        lambda: within(rng.choice(buffers).allocate(SIZE * rng.randint(1, 3)), lambda buffer: buffer.array()),
        lambda: work(cupy.empty(SIZE, "u1")),
        lambda: rng.choice([arena, *buffers]).clear(),
        lambda: ((owner := rng.choice([blobs, pools])).drop(), owner.restore()),
        lambda: rng.choice([allocator.free_all_blocks, rng.choice(streams).synchronize])(),
    ]
    for _ in range(STEPS):
        with rng.choice([*streams, cupy.cuda.Stream.null]):
            rng.choice(steps)()
    sim.drain(rng.choice(streams))
    sim.drain()
    assert [set(row.tobytes()) for row in seen.get()[: len(expected)]] == expected


@pytest.mark.parametrize("by_handle", [False, True])
def test_an_arena_waits_for_another_devices_default_stream(sim, pool, cupy, fill, copied, values, by_handle):
    arena, null = Arena(plan_offsets([("a", 0, 1, SIZE)])), cupy.cuda.Stream.null
    with arena as memory:
        fill(memory["a"], 1)
        sim.drain()
        array = memory["a"]
        with cupy.cuda.Device(1):
            out = copied(array)
            pool.record_stream(array, 0 if by_handle else null)
    with arena as memory:
        fill(memory["a"], 2)
    assert values(out, null) == {1}


@pytest.mark.parametrize("kind", ["pool", "buffers", "planned"])
def test_a_capture_may_be_begun_through_the_runtime(pool, cupy, streams, fill, copied, values, kind):
    runtime, out = cupy.cuda.runtime, cupy.empty(SIZE, "u1")
    blobs, buffers = BlobPool(plan_offsets([("a", 0, 1, SIZE)])), BufferPool()

    def from_pool(value):
        with blobs.acquire() as memory:
            copied(fill(memory["a"], value), out)

    def from_buffers(value):
        with buffers.allocate(SIZE) as buffer:
            copied(fill(buffer.array(), value), out)

    @planned
    def from_arena(value):
        copied(fill(cupy.empty(SIZE, "u1"), value), out)

    step = {"pool": from_pool, "buffers": from_buffers, "planned": from_arena}[kind]
    with streams[0]:
        step(1), step(1)
    with streams[1]:
        runtime.streamBeginCapture(streams[1].ptr, runtime.streamCaptureModeRelaxed)
        step(2)
        graph = runtime.streamEndCapture(streams[1].ptr)
        launchable = runtime.graphInstantiate(graph)
        step(3)
        bystander = fill(cupy.empty(SIZE, "u1"), 4)
        runtime.graphLaunch(launchable, streams[1].ptr)
    assert (values(out, streams[1]), values(bystander)) == ({2}, {4})
    runtime.graphExecDestroy(launchable)
    runtime.graphDestroy(graph)
