"""Ways for a driver to misbehave, most of them without an error. Each takes a `Liar`."""

import contextlib
import functools
import itertools
from types import SimpleNamespace

import cupy

from cupool import sim
from cupool.cli._doctor.checks import chunks, driver, full_device, operations, relocation, rig, streams
from cupool.cli._doctor.checks.data import MIB, PAGE


class Liar:
    """Stands between the checks and the simulated driver."""

    def __init__(self, monkeypatch, undo):
        self.patch, self.undo = monkeypatch.setattr, undo
        self.lanes = []
        self.calls = set()
        self._lies = {}
        self._bind, lane = driver.bind, chunks.Chunks.lane

        def bind(name, *arguments):
            self.calls.add(name)
            truth = self._bind(name, *arguments)
            return functools.partial(self._lies[name], *arguments) if name in self._lies else truth

        def noted_lane(*arguments):
            self.lanes.append(lane(*arguments))
            return self.lanes[-1]

        self.patch(driver, "bind", bind)
        self.patch(chunks.Chunks, "lane", noted_lane)

    def truly(self, name, *arguments):
        return self._bind(name, *arguments)()

    def replace(self, name, function):
        self._lies[name] = function

    def in_second_chunk(self, address):
        """Of the latest lane, at either of its addresses."""
        starts = [start for lane, homes in self.lanes[-1:] for start in (lane + PAGE, homes[1])]
        return any(0 <= address - start < PAGE for start in starts)


def ignored(name):
    return lambda liar: liar.replace(name, lambda *arguments: 0)


def refused(name, error=999):
    return lambda liar: sim.fail(name, forever=True, error=error)


def simulated(**options):
    return lambda liar: sim.configure(**options)


def answers(name, position, function):
    """The call is made, and then the answer at that position is replaced by `function(arguments)`."""

    def inject(liar):
        def lie(*arguments):
            result = liar.truly(name, *arguments)
            arguments[position]._obj.value = function(arguments)
            return result

        liar.replace(name, lie)

    return inject


def stream_ids_keep_changing(liar):
    ids = itertools.count(1)
    answers("cuStreamGetId", 1, lambda arguments: next(ids))(liar)


def no_stream_blocks(liar):
    """The streams that are said to block were made as non-blocking ones."""

    class Stream(cupy.cuda.Stream):
        def __init__(self):
            super().__init__(non_blocking=True)
            claimed.add(self.ptr)

    claimed = set()
    liar.patch(streams, "Stream", Stream)
    answers("cuStreamGetFlags", 1, lambda arguments: arguments[0] not in claimed)(liar)


def fences_miss_non_blocking_streams(liar):
    liar.replace("cuCtxRecordEvent", lambda context, event: liar.truly("cuEventRecord", event, driver.LEGACY_STREAM))


def device_waits_miss_non_blocking_streams(liar):
    liar.replace("cuCtxSynchronize", lambda: liar.truly("cuStreamSynchronize", driver.LEGACY_STREAM))


def a_fences_query_spoils_captures(liar):
    """It touches the whole context again, as recording the fence did."""
    fences = {}

    def record(context, event):
        fences[event] = context
        return liar.truly("cuCtxRecordEvent", context, event)

    def query(event):
        if event in fences:
            liar.truly("cuCtxRecordEvent", fences[event], event)
        return liar.truly("cuEventQuery", event)

    liar.replace("cuCtxRecordEvent", record)
    liar.replace("cuEventQuery", query)


def callbacks_run_on_the_callers_thread(liar):
    liar.replace("cuLaunchHostFunc", lambda stream, function, argument: function(argument) or 0)


def freed_memory_is_reused_at_once(allocate, free):
    def inject(liar):
        freed = []

        def reuse(answer, size, *flags):
            if not freed:
                return liar.truly(allocate, answer, size, *flags)
            answer._obj.value = freed.pop()
            return 0

        liar.replace(allocate, reuse)
        liar.replace(free, lambda address: freed.append(address) or 0)
        liar.undo.callback(lambda: [liar.truly(free, address) for address in freed])

    return inject


def released_memory_never_returns(liar):
    liar.replace("cuMemRelease", lambda handle: liar.undo.callback(liar.truly, "cuMemRelease", handle) and 0)


def mappings_run_out_for_good(liar):
    grants = itertools.count()

    def grant(*arguments):
        return driver.OUT_OF_MEMORY if next(grants) > 2000 else liar.truly("cuMemSetAccess", *arguments)

    liar.replace("cuMemSetAccess", grant)


def mapping_needs_free_memory(liar):
    """From the moment that the device has been filled, as if its page tables had no room."""
    take = full_device._take_all_but

    def take_and_refuse(*arguments):
        take(*arguments)
        sim.fail("cuMemSetAccess", forever=True, error=driver.OUT_OF_MEMORY)

    liar.patch(full_device, "_take_all_but", take_and_refuse)


def graphs_do_not_keep_user_objects(liar):
    liar.replace("cuGraphRetainUserObject", lambda graph, handle, *_: liar.truly("cuUserObjectRelease", handle, 1))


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

    liar.patch(relocation, "capturing", capturing)


def operations_miss_the_second_chunk(liar):
    """Only the checks' own stores and loads use cuMemcpy, so they see one second chunk, and the operation another."""
    shadow = driver.ask("cuMemAlloc_v2", PAGE)
    liar.undo.callback(liar.truly, "cuMemFree_v2", shadow)

    def diverted(address):
        return shadow + address % PAGE if liar.in_second_chunk(address) else address

    liar.replace("cuMemcpy", lambda to, source, size: liar.truly("cuMemcpy", diverted(to), diverted(source), size))


def the_second_chunk_is_unknown(liar):
    query = cupy.cuda.runtime.pointerGetAttributes

    def answer(address):
        return SimpleNamespace(type=0) if liar.in_second_chunk(address) else query(address)

    liar.patch(operations.runtime, "pointerGetAttributes", answer)


class CarelessPool:
    """Gives every caller the same memory, waits for nothing, and never recovers from running out."""

    def __init__(self, backend, **options):
        self._memory, self._left = cupy.cuda.Memory(64 * MIB), 32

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
