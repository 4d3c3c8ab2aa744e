"""Ways for a driver to misbehave, most of them without an error. Each takes a `Liar`."""

import contextlib
import functools
from types import SimpleNamespace

import cupy

from cupool import sim
from cupool.cli._doctor.checks import chunks, driver, mappings, rig
from cupool.cli._doctor.checks.data import MIB, PAGE


class Liar:
    """Stands between the checks and the simulated driver."""

    def __init__(self, monkeypatch):
        self.patch = monkeypatch.setattr
        self.spans = []
        self._lies = {}
        self._bind, span = driver.bind, chunks.Chunks.span

        def bind(name, *arguments):
            return functools.partial(self._lies.get(name, functools.partial(self.truly, name)), *arguments)

        def noted_span(*arguments):
            self.spans.append(span(*arguments))
            return self.spans[-1]

        self.patch(driver, "bind", bind)
        self.patch(chunks.Chunks, "span", noted_span)

    def truly(self, name, *arguments):
        return self._bind(name, *arguments)()

    def replace(self, name, function):
        self._lies[name] = function

    def in_second_chunk(self, address):
        return bool(self.spans) and 0 <= address - self.spans[-1] - PAGE < PAGE


def ignored(name):
    return lambda liar: liar.replace(name, lambda *arguments: 0)


def refused(name, error=999):
    return lambda liar: sim.fail(name, forever=True, error=error)


def simulated(**options):
    return lambda liar: sim.configure(**options)


def stream_id_is_the_handle(liar):
    def get_id(stream, answer):
        answer._obj.value = stream
        return 0

    liar.replace("cuStreamGetId", get_id)


def context_event_misses_non_blocking_streams(liar):
    liar.replace("cuCtxRecordEvent", lambda context, event: liar.truly("cuEventRecord", event, driver.LEGACY_STREAM))


def context_wait_misses_non_blocking_streams(liar):
    liar.replace("cuCtxWaitEvent", lambda _, event: liar.truly("cuStreamWaitEvent", driver.LEGACY_STREAM, event, 0))


def graphs_do_not_keep_user_objects(liar):
    liar.replace("cuGraphRetainUserObject", lambda graph, handle, *_: liar.truly("cuUserObjectRelease", handle, 1))


def allocations_are_misaligned(liar):
    def allocate(answer, size):
        result = liar.truly("cuMemAlloc_v2", answer, size + 8)
        answer._obj.value += 8
        return result

    liar.replace("cuMemAlloc_v2", allocate)
    liar.replace("cuMemFree_v2", lambda address: liar.truly("cuMemFree_v2", address - 8))


def a_second_mapping_is_other_memory(liar):
    mapped = set()

    def map_chunk(address, size, offset, handle, flags):
        if handle not in mapped:
            mapped.add(handle)
            return liar.truly("cuMemMap", address, size, offset, handle, flags)
        properties = driver.Properties(type=driver.ALLOCATION_PINNED, location=chunks.DEVICE)
        other = driver.ask("cuMemCreate", size, driver.byref(properties), 0)
        return liar.truly("cuMemMap", address, size, offset, other, flags) or liar.truly("cuMemRelease", other)

    def release(handle):
        mapped.discard(handle)
        return liar.truly("cuMemRelease", handle)

    liar.replace("cuMemMap", map_chunk)
    liar.replace("cuMemRelease", release)


def peers_get_no_access(liar):
    def grant(address, size, access, count):
        return 0 if access[0].location.id else liar.truly("cuMemSetAccess", address, size, access, count)

    liar.replace("cuMemSetAccess", grant)


def host_chunks_are_on_the_device(liar):
    liar.patch(chunks, "host_location", lambda: chunks.DEVICE)


def graphs_miss_a_new_chunk(liar):
    """To the caller, a graph that goes on using the old chunk looks like one that does nothing."""

    @contextlib.contextmanager
    def capturing(stream):
        with rig.capturing(stream) as graphs:
            yield graphs
        graph, unmaps = graphs[0], sim.calls()["cuMemUnmap"]
        graphs[0] = SimpleNamespace(launch=lambda on: sim.calls()["cuMemUnmap"] > unmaps or graph.launch(on))

    liar.patch(mappings, "capturing", capturing)


def operations_miss_the_second_chunk(liar):
    """Only the checks' own stores and loads use cuMemcpy, so they see one second chunk, and the operation another."""
    shadow = cupy.cuda.Memory(PAGE)

    def diverted(address):
        return shadow.ptr + address % PAGE if liar.in_second_chunk(address) else address

    liar.replace("cuMemcpy", lambda to, source, size: liar.truly("cuMemcpy", diverted(to), diverted(source), size))


def the_second_chunk_is_unknown(liar):
    query = cupy.cuda.runtime.pointerGetAttributes

    def answer(address):
        return SimpleNamespace(type=0) if liar.in_second_chunk(address) else query(address)

    liar.patch(cupy.cuda.runtime, "pointerGetAttributes", answer)


class CarelessPool:
    """Gives every caller the same memory, waits for nothing, and never recovers from running out."""

    def __init__(self, backend, **options):
        self._memory, self._left = cupy.cuda.Memory(64 * MIB), 24

    def malloc(self, size):
        self._left -= 1
        if self._left < 0:
            raise MemoryError
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(self._memory.ptr, size, self._memory, 0), 0)

    def free_all_blocks(self):
        pass

    def total_bytes(self):
        return 0


def the_pool_is_careless(liar):
    liar.patch(rig, "MemoryPool", CarelessPool)


def moving_loses_data(method):
    """That method of the pool leaves a wrong word in each live block."""

    def inject(liar):
        move = getattr(rig.MemoryPool, method)

        def move_badly(pool):
            result = move(pool)
            for block in pool.snapshot().blocks:
                cupy.cuda.runtime.memset(block.address, 0xEE, 4)
            return result

        liar.patch(rig.MemoryPool, method, move_badly)

    return inject
