"""A correct CUDA program, built step by step on real CuPy, that notices when a pool lets two users share memory.

Each block is filled with a value of its own. Reads are queued like any other work, land in a log, and are compared
once they have run. Nothing here waits unless a step says so, since a wait would hide the race that it looks for.
"""

import contextlib
import ctypes
import gc
import itertools
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import cupy
import numpy
from cupy.cuda import runtime

import cupool
from cupool import sim
from cupool._alloc.base import allocators
from cupool._native import core, ffi, lib

MIB = 2**20
BACKENDS = ("vmm", "malloc", "managed", "pinned")
KINDS = ("legacy", "blocking", "non_blocking", "per_thread", "external")
MODES = (runtime.streamCaptureModeRelaxed, runtime.streamCaptureModeThreadLocal, runtime.streamCaptureModeGlobal)
UNREAD = 255
MOST_SAMPLES = 512
LOG_BYTES = 16 * MIB
DRIVER = ctypes.CDLL("libcuda.so.1")


def host_bytes(address, size):
    return numpy.frombuffer((ctypes.c_ubyte * size).from_address(address), numpy.uint8)


def clear_the_stage():
    """Takes back what earlier tests have cached. Otherwise a shortage would trim their pools, or a capture record
    events for them, and the driver's counts would change for no reason of the program's."""
    sim.drain()
    gc.collect()
    core.close_orphans()
    for pool in allocators():
        for handle in pool._handles().values():
            lib.cp_pool_trim(handle, ffi.NULL)


def set_peer_access(enabled):
    for device in range(2):
        cupy.cuda.Device(device).synchronize()  # which starts its context
    for device in range(2):
        with cupy.cuda.Device(device), contextlib.suppress(runtime.CUDARuntimeError):  # it is so already
            (runtime.deviceEnablePeerAccess if enabled else runtime.deviceDisablePeerAccess)(1 - device)


class RuntimeGraph:
    """As a library makes one through `cupy.cuda.runtime`."""

    def __init__(self, graph):
        self.executable = runtime.graphInstantiate(graph)
        runtime.graphDestroy(graph)

    def launch(self, stream):
        runtime.graphLaunch(self.executable, stream.ptr)

    def __del__(self):
        runtime.graphExecDestroy(self.executable)


class Lane:
    """A stream, with the device and the thread that it is used from."""

    def __init__(self, kind, device, threaded):
        self.kind, self.device = kind, device
        self.thread = ThreadPoolExecutor(1) if threaded else None
        with cupy.cuda.Device(device), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if kind in ("external", "library"):
                self.stream = cupy.cuda.ExternalStream(runtime.streamCreateWithFlags(1), device)
            elif kind in ("legacy", "per_thread"):
                self.stream = cupy.cuda.Stream.null if kind == "legacy" else cupy.cuda.Stream.ptds
            else:
                self.stream = cupy.cuda.Stream(non_blocking=kind == "non_blocking")
        self.identity = (device, self.stream.ptr, self.thread if kind == "per_thread" else None)

    def __repr__(self):
        return f"{self.kind} stream of device {self.device}"

    def run(self, function, *arguments):
        def with_stream_current():
            with cupy.cuda.Device(self.device), self.stream:
                return function(*arguments)

        return self.thread.submit(with_stream_current).result() if self.thread else with_stream_current()

    def mark(self):
        return self.run(lambda: self.stream.record(cupy.cuda.Event(disable_timing=True)))

    def wait(self, event):
        if event:
            self.run(self.stream.wait_event, event)

    def finish(self):
        self.run(sim.drain, self.stream)

    def close(self):
        """The stream's work keeps running."""
        if self.kind == "external":
            runtime.streamDestroy(self.stream.ptr)
        if self.kind == "library":  # which tells CuPy nothing
            assert not DRIVER.cuStreamDestroy_v2(ctypes.c_void_p(self.stream.ptr))
        if self.thread:
            self.thread.shutdown()
        self.stream = None


@dataclass(eq=False)
class Graph:
    lanes: list  # those in the capture, the origin first
    reads: list = field(default_factory=list)
    inputs: list = field(default_factory=list)  # blocks from before the capture, which the program must keep
    freed: list = field(default_factory=list)  # inputs freed during the capture, which the pool must keep
    ready: list = field(default_factory=list)  # the events after which its inputs hold their values
    home: Lane | None = None  # of the last launch
    executable: object = None


@dataclass(eq=False)
class Block:
    pointer: object
    size: int
    value: int
    origin: Lane
    home: Lane | None  # where it is read after each step; None until it has been written
    written: object = None
    graph: Graph | None = None  # the graph that writes it
    pinned: bool = False


class CheckedProgram:
    """The streams and the data of a program, on whatever pool."""

    def __init__(self):
        self.scratch = runtime.hostAlloc(256 * MOST_SAMPLES + LOG_BYTES, runtime.hostAllocPortable)
        self.log_address = self.scratch + 256 * MOST_SAMPLES
        host_bytes(self.scratch, 256 * MOST_SAMPLES)[:] = numpy.repeat(numpy.arange(256), MOST_SAMPLES)
        self.log, self.logged = host_bytes(self.log_address, LOG_BYTES), 0
        self.before = self.resources()
        self.values = itertools.cycle(range(1, UNREAD))
        self.lanes, self.blocks, self.graphs, self.reads, self.capture = [], [], [], [], None

    @staticmethod
    def resources():
        held = {device: sim.held_bytes(device) for device in range(2)}
        others = {"pinned": sim.pinned_bytes(), "host": sim.host_bytes(), "addresses": sim.reserved_address_bytes()}
        return {**sim.live_objects(), **held, **others}

    def leaks(self):
        left = {name: count - self.before[name] for name, count in self.resources().items()}
        return {name: count for name, count in left.items() if count > 0}

    def captures(self, lane):
        return bool(self.capture) and any(lane.identity == member.identity for member in self.capture.lanes)

    def is_barred(self, lane):
        """The legacy stream may not be used while a blocking stream captures."""
        members = self.capture.lanes if self.capture and lane.kind == "legacy" else []
        return any(member.kind in ("blocking", "per_thread") for member in members)

    def runs(self, lane):
        return not self.captures(lane) and not self.is_barred(lane)

    @staticmethod
    def samples(block):
        """Runs of (address, pitch, count): the block's ends, and a grid that other blocks on its memory would share."""
        start, pitch = block.pointer.ptr, 512 if block.size <= 2**15 else 2**14 if block.size <= MIB else 2**18
        pitch = pitch if block.size <= 32 * MIB else 2 * MIB
        grid = range(-(-start // pitch) * pitch, start + block.size, pitch)
        return [(start, max(block.size - 1, 1), 1 + (block.size > 1)), (grid.start, pitch, len(grid))]

    def new_slot(self, count):
        self.log[self.logged : self.logged + count] = UNREAD
        self.logged += count
        return self.logged - count

    def write(self, block, lane):
        for address, pitch, count in self.samples(block):
            if block.pinned:
                host_bytes(address, (count - 1) * pitch + 1)[::pitch] = block.value
            else:
                source = self.scratch + block.value * MOST_SAMPLES
                runtime.memcpy2DAsync(address, pitch, source, 1, 1, count, runtime.memcpyDefault, lane.stream.ptr)

    def queue_read(self, block, lane):
        for address, pitch, count in self.samples(block):
            slot = self.new_slot(count)
            target = self.log_address + slot
            runtime.memcpy2DAsync(target, 1, address, pitch, 1, count, runtime.memcpyDefault, lane.stream.ptr)
            reads = self.capture.reads if self.captures(lane) else self.reads
            reads.append((slot, count, block.value, f"{block.size} bytes at {block.pointer.ptr:#x} on the {lane}"))

    def queue_launch(self, graph, lane):
        lane.run(graph.executable.launch, lane.stream)
        for source, count, value, what in graph.reads:  # the next launch overwrites the graph's own slots
            slot = self.new_slot(count)
            copy = self.log_address + slot, self.log_address + source, count, runtime.memcpyDefault, lane.stream.ptr
            lane.run(runtime.memcpyAsync, *copy)
            self.reads.append((slot, count, value, f"{what}, in a graph"))

    def compare_reads(self):
        waiting = []
        for read in self.reads:
            slot, count, value, what = read
            seen = self.log[slot : slot + count].tobytes()
            if seen[:1] == bytes([UNREAD]):
                waiting.append(read)
            else:
                assert seen == bytes([value]) * count, f"a read of {what} gave {set(seen)}, not {value}"
        self.reads = waiting


class Program(CheckedProgram):
    """One that keeps cupool's rules, on one of its pools."""

    def __init__(self, backend, around_pool=contextlib.nullcontext, **options):
        """`around_pool()` is entered around each call into the pool."""
        super().__init__()
        self.pinned, self.around_pool = backend == "pinned", around_pool
        self.pool = cupool.PinnedMemoryPool(**options) if self.pinned else cupool.MemoryPool(backend, **options)

    def part(self, device):
        return self.pool if self.pinned else self.pool.device(device)

    def blocks_on(self, device):
        return [block for block in self.blocks if self.pinned or block.origin.device == device]

    # What a correct program may do

    def may_read(self, block, lane):
        if block.graph:
            return block.graph is self.capture and lane.identity == block.origin.identity
        return block.home is not None and not self.is_barred(lane)

    def may_free(self, block, lane):
        """A graph's input may go only during the capture, and where the pool can tell that the two are related."""
        holders = [graph for graph in self.graphs if block in graph.inputs]
        if holders != [self.capture]:
            return not holders
        return self.captures(lane) or self.capture.lanes[0].thread in (lane.thread, block.origin.thread)

    # Steps

    def add_lane(self, kind, device=0, threaded=False):
        self.lanes.append(Lane(kind, device, threaded))
        return self.lanes[-1]

    def drop_lane(self, lane, heir):
        for graph in self.graphs:
            if graph.home is lane:
                heir.wait(lane.mark())
                graph.home = heir
        for block in self.blocks:
            if block.home is lane:
                heir.wait(block.written)
                self.record(block, heir)
                block.home = heir
        self.lanes.remove(lane)
        lane.close()

    def call(self, lane, function, *arguments):
        def guarded():
            with self.around_pool():
                return function(*arguments)

        return lane.run(guarded)

    def record(self, block, lane):
        self.call(lane, self.pool.record_stream, block.pointer, lane.stream)

    def allocate(self, lane, size):
        block = Block(self.call(lane, self.pool.malloc, size), size, next(self.values), lane, lane, pinned=self.pinned)
        self.blocks.append(block)
        lane.run(self.write, block, lane)
        if self.captures(lane) and not self.pinned:
            block.home, block.graph = None, self.capture
        elif not self.pinned:
            block.written = lane.mark()
        lane.run(self.queue_read, block, lane)
        return block

    def read(self, block, lane, record=True):
        if record:
            self.record(block, lane)
        if not self.captures(lane):
            lane.wait(block.written)
        elif not block.graph and block not in self.capture.inputs:
            self.capture.inputs.append(block)
            self.capture.ready.append(block.written)
        lane.run(self.queue_read, block, lane)

    def free(self, block, lane):
        self.blocks.remove(block)
        if self.capture and block in self.capture.inputs:
            self.capture.inputs.remove(block)
            self.capture.freed.append(block)
        block.written = None
        self.call(lane, setattr, block, "pointer", None)

    def begin_capture(self, lane, mode):
        lane.run(lane.stream.begin_capture, mode)
        self.capture = Graph([lane])
        self.graphs.append(self.capture)

    def fork_capture(self, lane):
        lane.wait(self.capture.lanes[0].mark())
        self.capture.lanes.append(lane)

    def end_capture(self):
        graph, origin = self.capture, self.capture.lanes[0]
        for lane in graph.lanes[1:]:
            origin.wait(lane.mark())
        graph.executable, self.capture = origin.run(origin.stream.end_capture), None
        return graph

    def launch(self, graph, lane):
        outputs = [block for block in self.blocks if block.graph is graph]
        for block in graph.inputs + outputs:
            self.record(block, lane)
        for event in [*graph.ready, graph.home and graph.home.mark()]:
            lane.wait(event)
        self.queue_launch(graph, lane)
        graph.home, written = lane, lane.mark()
        for block in outputs:
            block.home, block.written = lane, written

    def drop_graph(self, graph):
        self.graphs.remove(graph)
        graph.executable = graph.ready = None
        for block in self.blocks:
            if block.graph is graph:
                block.graph = None

    # Checks

    def check(self):
        for device in [0] if self.pinned else self.pool._handles():
            part, blocks = self.part(device), self.blocks_on(device)
            part._validate()
            now, name = part._counters(), "pinned" if self.pinned else device
            assert now.live_bytes == sum(-(-block.size // 512) * 512 for block in blocks)
            assert now.live_bytes <= now.peak_live_bytes and now.held_bytes <= now.peak_held_bytes
            assert now.live_bytes <= now.held_bytes + now.host_bytes
            taken = (sim.pinned_bytes() if self.pinned else sim.held_bytes(device)) - self.before[name]
            # The driver rounds each cuMemAlloc up to whole pages.
            rounding = 2 * MIB * (sim.live_objects()["allocations"] - self.before["allocations"])
            assert now.held_bytes <= taken <= now.held_bytes + rounding, (now.held_bytes, taken, self.before)
        on_host = sum(self.part(device)._counters().host_bytes for device in self.pool._handles())
        assert on_host == sim.host_bytes() - self.before["host"]
        extents = sorted((block.pointer.ptr, block.size) for block in self.blocks)
        assert all(start % 512 == 0 for start, _ in extents)
        assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(extents))
        for lane in filter(self.runs, self.lanes):
            if blocks := [block for block in self.blocks if block.home is lane]:
                lane.run(list, map(self.queue_read, blocks, itertools.repeat(lane)))
        self.compare_reads()
        violations = sim.violations()
        assert not violations, violations

    def finish(self):
        """Run all work, the newest streams first, and then read every block once more."""
        if self.capture:
            self.end_capture()
        for lane in reversed(self.lanes):
            lane.finish()
        sim.drain()
        self.check()
        sim.drain()
        self.compare_reads()
        assert not self.reads

    def close(self):
        """Drop everything, and return what the driver has not got back."""
        if self.capture:
            with contextlib.suppress(runtime.CUDARuntimeError):
                self.end_capture()
        for graph in self.graphs:
            graph.executable = graph.ready = None
        for block in self.blocks:
            block.pointer = block.written = None
        for lane in self.lanes:
            lane.close()
        survivor, self.pool = weakref.ref(self.pool), None
        sim.drain()
        gc.collect()
        core.close_orphans()
        left = self.leaks()
        if pool := survivor():  # a failure's traceback holds it, and its memory would upset the next program
            for handle in pool._handles().values():
                lib.cp_pool_trim(handle, ffi.NULL)
        runtime.freeHost(self.scratch)
        return left
