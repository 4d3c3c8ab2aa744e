"""Random correct programs on every backend keep their data, and run out of memory only when they do not fit.

The fit that is demanded: a request is granted if its whole pages fit beside the memory that the pool cannot release.

- On `vmm`, that is the 2 MiB pages under the blocks in use. Free pages can be mapped anywhere, and these programs let
  the pool compact the chunks that are partly free.
- On the other backends it is the driver's allocations under those blocks, which can only be released whole.
- A block is in use while it is live, and while a graph exists during whose capture it was allocated or freed. A
  dropped graph on another GPU exists until its launch has run, since a shortage need not wait for that GPU.
- A pool that has overflowed leaves 1/64 of the device to kernels.

A capture allows no wait for the GPU. So during one, a dropped graph exists if its launch had not run by the start, and
`vmm` cannot compact and is held to whole chunks. The pinned pool can then release nothing, and only the room beside
what it holds is demanded.

When memory is short, a capture may take memory on which its stream still has work, as it always does on CuPy's pool.
The launches of such a graph wait for that stream's earlier work.
"""

import ctypes
import functools
import math
import traceback

import cupy
import pytest
from proof.program import BACKENDS, DRIVER, KINDS, MIB, MODES, Program, clear_the_stage
from proof.steps import EITHER, EXAMPLES, OFTEN, PICKS, SELDOM, check, each_of, maybe, pick, scripts, several, step

import cupool
from cupool import sim
from cupool._diagnosis import oom

PAGE = 2 * MIB
SIZES = (1, 513, 70_000, MIB, MIB + 1, 3 * MIB, 8 * MIB, 9 * MIB + 5, 16 * MIB, 22 * MIB)
LANES = each_of(KINDS, [0, 0, 0, 0, 1], SELDOM)
SETUP = {
    "capacity": [32 * MIB, 48 * MIB, 96 * MIB, 1024 * MIB],
    "streams": ["lazy", "lazy", "lazy", "busy"],
    "cache_limit": [None, None, None, 0, 12 * MIB],
    "slack": [0.01, 0, math.inf],
    "overflow": [None, None, 12 * MIB, 200 * MIB],
    "ballast": [0, 8192 * MIB],
    "driver": [13000, 13000, 13000, 12040],
    "first_lanes": several(LANES, 2, 4),
}


def whole_pages(size):
    return -(-size // PAGE) * PAGE


def pages_under(block):
    start = block.pointer.ptr
    return {(address, PAGE) for address in range(start // PAGE * PAGE, start + block.size, PAGE)}


def chunks_under(block):
    """As the driver sees them, so that the bound does not rest on the pool's own account."""
    chunks, address, start, size = set(), block.pointer.ptr, ctypes.c_uint64(), ctypes.c_size_t()
    while address < block.pointer.ptr + block.size:
        assert not DRIVER.cuMemGetAddressRange_v2(ctypes.byref(start), ctypes.byref(size), ctypes.c_uint64(address))
        chunks.add((start.value, whole_pages(size.value)))
        address = start.value + size.value
    return chunks


def fill_shared_pages(device):
    """The driver packs small allocations. One that joined an earlier test's would seem to take nothing."""
    fillers, held, size = [], sim.held_bytes(device), MIB // 2
    while size >= 512:
        fillers.append(cupy.cuda.Memory(size))
        if sim.held_bytes(device) > held:
            fillers.pop()
            size //= 2
    return fillers


class MeasuredProgram(Program):
    """It knows how much memory the pool cannot release."""

    def __init__(self, backend, **options):
        super().__init__(backend, **options)
        self.backend, self.captured_in, self.kept = backend, {}, []
        self.last_launches, self.still_running, self.before_capture = {}, set(), {}

    def allocate(self, lane, size):
        block = super().allocate(lane, size)
        self.captured_in[block] = self.capture
        return block

    def free(self, block, lane):
        if graphs := {self.captured_in.pop(block), self.capture} - {None}:
            self.kept.append((graphs, block.origin.device, pages_under(block), chunks_under(block)))
        super().free(block, lane)

    def launch(self, graph, lane):
        super().launch(graph, lane)
        self.last_launches[graph] = lane.mark()

    def running_graphs(self):
        return {graph for graph, event in self.last_launches.items() if not event.done}

    def begin_capture(self, lane, mode):
        self.still_running = self.running_graphs()
        self.before_capture = {lane.identity: lane.mark()}
        super().begin_capture(lane, mode)

    def fork_capture(self, lane):
        self.before_capture[lane.identity] = lane.mark()
        super().fork_capture(lane)

    def close(self):
        self.last_launches.clear()
        self.before_capture.clear()
        return super().close()

    def bytes_in_use(self, device):
        by_page = self.backend == "vmm" and not self.capture
        extents = set().union(*map(pages_under if by_page else chunks_under, self.blocks_on(device)))
        running = self.still_running if self.capture else self.running_graphs()
        existing = {*self.graphs, *(graph for graph in running if self.capture or graph.lanes[0].device != device)}
        for graphs, home, pages, chunks in self.kept:
            if graphs & existing and (self.pinned or home == device):
                extents |= pages if by_page else chunks
        return sum(size for _, size in extents)


class Machine:
    def __init__(self, backend, capacity, streams, cache_limit, slack, overflow, ballast, driver, first_lanes):
        """A large device with ballast has as little room as a small one, but chunks of several pages to compact."""
        clear_the_stage()
        sim.configure(capacity="80GiB", streams=streams, driver_version=driver)
        taken = [sim.held_bytes(device) for device in range(2)]  # by arrays that earlier tests have kept
        self.ballast = []
        for device in range(2):
            with cupy.cuda.Device(device):
                self.ballast += fill_shared_pages(device)
                self.ballast.append(cupy.cuda.Memory(max(taken) - taken[device] + ballast))
        sim.configure(capacity=max(taken) + ballast + capacity)
        options = {"cache_limit": cache_limit} | ({} if backend == "pinned" else {"slack": slack})
        if backend == "vmm":
            options |= {"overflow": overflow, "compact": "always"}
        if backend in ("pinned", "managed"):  # the device's size does not bound these
            options["limit"] = capacity
        self.backend, self.capacity, self.program = backend, capacity, MeasuredProgram(backend, **options)
        self.headroom = (max(taken) + ballast + capacity) // 64
        for lane in first_lanes:
            self.program.add_lane(*lane)

    def lane(self, number, condition=lambda lane: True):
        return pick(number, list(filter(condition, self.program.lanes)))

    def try_allocate(self, lane, size):
        program = self.program
        part = program.part(lane.device)
        held, limit = part.total_bytes(), part.get_limit()
        if program.captures(lane) and held + whole_pages(size) > min(limit or self.capacity, self.capacity):
            program.capture.ready.append(program.before_capture[lane.identity])
        try:
            block = program.allocate(lane, size)
        except cupy.cuda.memory.OutOfMemoryError:
            stuck = program.capture and program.pinned
            in_use = part.total_bytes() if stuck else program.bytes_in_use(lane.device)
            room = min(limit or self.capacity, self.capacity - (self.headroom if part.stats().host_bytes else 0))
            assert in_use + whole_pages(size) > room, f"{size} bytes were refused, with {in_use} of {room} in use"
            return None
        assert not limit or part.total_bytes() <= max(limit, held)
        return block

    def overtake(self, lane, size):
        """Ask for what was just freed, and write it ahead of all other streams: then a missing dependency shows."""
        if lane in self.program.lanes and not self.program.is_barred(lane) and self.try_allocate(lane, size):
            lane.finish()

    def release(self, block, lane, read_first=False, overtake=False):
        program = self.program
        if read_first and program.may_read(block, lane) and program.may_free(block, lane):
            program.read(block, lane, record=False)
        if program.may_free(block, lane):
            program.free(block, lane)
            if overtake:
                self.overtake(block.origin, block.size)

    @step(on=PICKS, size=SIZES, finished=maybe(PICKS), eager=EITHER)
    def allocate(self, on, size, finished, eager):
        if finished is not None:
            self.lane(finished).finish()
        if lane := self.lane(on, lambda lane: not self.program.is_barred(lane)):
            (self.overtake if eager else self.try_allocate)(lane, size)

    @step(on=PICKS, sizes=several(SIZES, 1, 3))
    def use_temporaries(self, on, sizes):
        if lane := self.lane(on, lambda lane: not self.program.is_barred(lane)):
            for block in [self.try_allocate(lane, size) for size in sizes]:
                if block:
                    self.program.free(block, lane)

    @step(which=PICKS, on=maybe(PICKS), read_first=OFTEN, overtake=OFTEN)
    def free(self, which, on, read_first, overtake):
        if block := pick(which, self.program.blocks):
            self.release(block, block.home or self.lane(0) if on is None else self.lane(on), read_first, overtake)

    @step(which=PICKS, on=PICKS, then_free=OFTEN)
    def read_with_record_stream(self, which, on, then_free):
        program = self.program
        block = pick(which, program.blocks)
        if block and (lane := self.lane(on, lambda lane: lane is not block.home and program.may_read(block, lane))):
            program.read(block, lane)
            if then_free:
                self.release(block, block.home or lane, overtake=True)

    @step(on=PICKS, other=maybe(PICKS))
    def synchronise(self, on, other):
        lane = self.lane(on, self.program.runs)
        if lane and other is None:
            lane.finish()
        elif lane:
            lane.wait(self.lane(other, self.program.runs).mark())

    @step(old=PICKS, heir=PICKS, new=maybe(LANES), size=SIZES)
    def replace_stream(self, old, heir, new, size):
        """The driver gives the new stream the handle of the old one, if that was destroyed."""
        program, lane = self.program, self.lane(old)
        if not program.capture:
            if block := self.try_allocate(lane, size):
                program.free(block, lane)
            program.drop_lane(lane, self.lane(heir, lambda other: other is not lane))
        if len(program.lanes) < 6:
            self.overtake(program.add_lane(*new or (lane.kind, lane.device, bool(lane.thread))), size)

    @step(on=PICKS, mode=MODES, inputs=several(PICKS, 0, 2), made=several(SIZES, 0, 3))
    def capture(self, on, mode, inputs, made):
        """Begins a capture, or brings another stream into the open one."""
        program = self.program
        if not program.capture:
            if lane := self.lane(on, lambda lane: lane.kind != "legacy"):
                program.begin_capture(lane, mode)
        else:
            device = program.capture.lanes[0].device
            if lane := self.lane(on, lambda one: one.kind != "legacy" and one.device == device and program.runs(one)):
                program.fork_capture(lane)
        if lane:
            for number in inputs:
                if block := pick(number, [block for block in program.blocks if program.may_read(block, lane)]):
                    program.read(block, lane, record=lane is not program.capture.lanes[0])
                    if number % 3:
                        self.release(block, self.lane(number))
            for index, size in enumerate(made):
                if (block := self.try_allocate(lane, size)) and index % 2 == 0:
                    program.free(block, lane)

    @step(which=PICKS, on=PICKS, then=["keep", "finish", "drop"])
    def launch(self, which, on, then):
        program = self.program
        graph = program.end_capture() if program.capture else pick(which, program.graphs)
        if graph and (lane := self.lane(on, lambda lane: lane.device == graph.lanes[0].device)):
            for block in graph.freed:
                self.overtake(block.origin, block.size)
            program.launch(graph, lane)
            if then == "finish":
                lane.finish()
        if graph and then == "drop":
            program.drop_graph(graph)

    @step(on=PICKS, how=["all", "stream", 0, 5 * MIB + 512, 24 * MIB])
    def trim_or_limit(self, on, how):
        program, lane = self.program, self.lane(on)
        if isinstance(how, int):
            lane.run(program.pool.set_limit, how or self.capacity)
        elif how == "stream" and not program.pinned:
            lane.run(program.pool.free_all_blocks, lane.stream)
        else:
            lane.run(program.pool.free_all_blocks)
            if not program.blocks_on(lane.device) and not program.graphs:
                assert program.part(lane.device).total_bytes() == 0

    @step(on=PICKS, size=SIZES, other=PICKS, heir=PICKS)
    def read_on_a_stream_that_the_pool_never_hears_of(self, on, size, other, heir):
        """As under CuPy's pool, only the allocating stream has to be ordered after that reader."""
        program, lane = self.program, self.lane(on)
        reader = self.lane(other, lambda one: one.device == lane.device)
        if program.pinned or program.capture:
            return
        block = self.try_allocate(lane, size)
        if block:
            program.read(block, reader, record=False)
            program.free(block, lane)
            lane.wait(reader.mark())
            self.overtake(self.lane(heir), size)

    @step(on=PICKS, how=["compact", "offload", "restore"], which=several(PICKS, 0, 2))
    def move_live_memory(self, on, how, which):
        program, lane = self.program, self.lane(on)
        if self.backend != "vmm":
            return
        blocks = program.blocks_on(lane.device) if how != "compact" else []
        pointers = [pick(number, blocks).pointer for number in which if blocks]
        try:
            lane.run(getattr(program.pool, how), *pointers)
        except cupy.cuda.memory.OutOfMemoryError:
            assert how == "restore"
        except MemoryError:  # the part of a chunk that was to stay on the device found no room there again
            assert how != "restore"
        except cupool.CupoolError:
            assert program.capture
        else:
            now = program.part(lane.device).stats()
            # The pool uses the last bytes of a limit through cuMemAlloc, and that memory cannot move.
            if how == "offload" and not pointers and sim.live_objects()["allocations"] == program.before["allocations"]:
                assert now.held_bytes == 0
            if how == "restore" and not pointers:
                assert now.host_bytes == 0


def find_fault(backend, script):
    machine, fault = Machine(backend, **script.setup), None
    try:
        for name, arguments in script.steps:
            getattr(machine, name)(**arguments)
            machine.program.check()
        machine.program.finish()
    except Exception as error:
        fault = "".join(traceback.format_exception(error))
    left, violations = machine.program.close(), sim.violations()
    return fault or ((left or violations) and f"left behind: {left}, violations: {violations}")


@pytest.mark.filterwarnings("ignore:.*overflow to host memory")
@pytest.mark.timeout(max(600, EXAMPLES))
@pytest.mark.parametrize("backend", BACKENDS)
def test_random_programs_keep_their_data_and_fit(sim, backend, monkeypatch):
    monkeypatch.setattr(oom, "add_account", lambda *_: None)  # its look at who holds the arrays is slow, and unread
    # Other tests leave such things behind, which must not upset the counts.
    earlier, _small = cupool.MemoryPool(), cupy.cuda.Memory(512)
    earlier.malloc(4 * MIB)
    for script in scripts(backend, Machine, SETUP, count=50, length=50):
        check(script, functools.partial(find_fault, backend))
