"""Programs that are written for CuPy's pool, and run on any.

They are as sloppy as that pool allows. They lean on its rules, though never on its luck in placing a block:

- Freed memory goes only to the stream that allocated it, or to a later stream with the same handle. So an array may be
  dropped while other streams, other GPUs or graphs still use it, as long as its stream is ordered after them before
  that writes to a new array. What a stream must still wait for is its *debt*.
- A trim waits for the GPU, and for the peers that have access to it. While there is room nothing else waits, so a
  stream may be blocked for the whole program, as by a receive that no peer has matched.
- An array may be dropped anywhere: under any stream, in any thread, in a host callback, or by the collector in one.
"""

import contextlib
import gc
import traceback
from dataclasses import dataclass, field, replace

import cupy
from cupy.cuda import runtime
from proof.program import KINDS, MIB, Block, CheckedProgram, Graph, Lane, RuntimeGraph, clear_the_stage, set_peer_access
from proof.steps import EITHER, OFTEN, PICKS, SELDOM, each_of, maybe, pick, several, step

from cupool import sim

DEVICES = (0, 1)
PAGE = 2 * MIB
ROOMY = 64 * 2**30
MOST_LANES = 7
SIZES = (1, 513, 70_000, MIB, MIB + 1, 3 * MIB, 8 * MIB, 8 * MIB, 9 * MIB + 5, 22 * MIB, 90 * MIB, 150 * MIB)
LANES = each_of([*KINDS, "non_blocking", "library"], [0, 0, 0, 1], SELDOM)
PLACES = ("its stream", "its stream", "another stream", "a callback", "a collection in a callback")
SETUP = {
    "others": [2 * 2**30, ROOMY],
    "streams": ["lazy", "lazy", "lazy", "busy"],
    "driver": [13000, 13000, 13000, 12040],
    "fresh_fences": ["complete", "complete", "pending"],
    "peers": EITHER,
    "receives": SELDOM,
    "first_lanes": several(LANES, 2, 4),
}


@dataclass
class Room:
    """How much memory each GPU has."""

    sizes: tuple = (ROOMY, ROOMY)
    short: bool = False  # a pool may have to trim at any allocation, and wait for the GPU to do that
    optional: set = field(default_factory=set)  # the requests that the program does without
    grows: bool = False  # by what graphs keep


@dataclass
class Outcome:
    faults: list = field(default_factory=list)
    refused: set = field(default_factory=set)  # the requests that ran out of memory
    hangs: set = field(default_factory=set)  # (step, device) where a posted receive was waited for
    trims: set = field(default_factory=set)  # the steps in which the program asked for a wait
    peaks: tuple = ()


@dataclass(eq=False)
class Array(Block):
    readers: dict = field(default_factory=dict)  # by lane, an event after its last use
    recorded: set = field(default_factory=set)  # the lanes that `record_stream` was told of


@dataclass(eq=False)
class SloppyGraph(Graph):
    by_runtime: bool = False
    borrowed: set = field(default_factory=set)  # the lanes of the arrays that it uses and the program has dropped
    has_temporaries: bool = False
    stale: bool = False  # CuPy's pool may have released such memory
    launched: object = None


def shares_memory(lane, origin):
    """Whether CuPy's pool may give the lane what was allocated on `origin`. It tells threads apart by reused ids."""
    in_threads = lane.identity[2] and origin.identity[2] and lane.device == origin.device
    return lane.identity == origin.identity or bool(in_threads and origin.stream is None)


def drop_in_a_collection(box):
    cycle = [box.pop()]
    cycle.append(cycle)
    del cycle
    gc.collect(0)


class SloppyProgram(CheckedProgram):
    def __init__(self, make_pools, room, others, streams, driver, fresh_fences, peers, receives, first_lanes):
        clear_the_stage()
        sim.configure(capacity=2 * ROOMY, streams=streams, driver_version=driver, fresh_fences=fresh_fences)
        set_peer_access(peers)
        sim.reset()
        self.room, self.peers, self.outcome = room, peers, Outcome()
        self.capacity = max(sim.held_bytes(device) + room.sizes[device] for device in DEVICES)
        self.ballast = []
        for device in DEVICES:
            with cupy.cuda.Device(device):
                self.ballast.append(cupy.cuda.Memory(self.capacity - sim.held_bytes(device) - room.sizes[device]))
        sim.configure(capacity=self.capacity + others)
        super().__init__()
        self.pool, self.pinned_pool = make_pools()
        for device in DEVICES:
            with cupy.cuda.Device(device):
                self.pool.used_bytes()  # it sees the whole GPU, and then other processes take their part
        sim.configure(capacity=self.capacity)
        self.debts, self.paid, self.callbacks = [], {}, []
        self.number, self.owes_trim = 0, False
        self.blocked = [Lane("non_blocking", device, False) for device in DEVICES]
        self.unposted = list(DEVICES) if receives and not room.short else []
        self.lanes = [Lane(*lane) for lane in first_lanes]

    def lane(self, number, condition=None):
        return pick(number, list(filter(condition or self.runs, self.lanes)))

    def neighbours(self, device):
        return DEVICES if self.peers else (device,)

    # What CuPy's pool allows

    def may_allocate(self, lane):
        """A graph would overwrite a new array on a stream whose freed memory it uses."""
        taken = [origin for graph in self.graphs for origin in graph.borrowed]
        taken += [graph.lanes[0] for graph in self.graphs if graph.has_temporaries and graph is not self.capture]
        return self.runs(lane) and not any(shares_memory(lane, origin) for origin in taken)

    def may_read(self, array, lane):
        reaches = array.pinned or lane.device in self.neighbours(array.origin.device)
        return reaches and array.home is not None and self.runs(lane)

    def debts_of(self, lane, since=0):
        return [event for origin, event in self.debts[since:] if shares_memory(lane, origin)]

    def before_a_trim(self, device):
        """A callback that frees would deadlock on that pool's lock, and a graph may lose its freed memory."""
        while self.callbacks:
            self.callbacks.pop()[0].synchronize()
        for graph in self.graphs:
            graph.stale |= graph.lanes[0].device == device and bool(graph.borrowed or graph.has_temporaries)

    def make_way_for_a_graph(self, size):
        """cupool lets a graph keep whatever is allocated or freed during its capture, so the GPUs grow by that much."""
        if self.capture and self.room.grows:
            self.capacity += -(-size // PAGE) * PAGE + PAGE
            sim.configure(capacity=self.capacity)

    # Arrays

    def request(self, lane, size, pinned):
        if self.room.short and not self.captures(lane):
            self.before_a_trim(lane.device)
        self.make_way_for_a_graph(size)
        request = self.number, len(self.blocks), size
        try:
            pointer = lane.run((self.pinned_pool if pinned else self.pool).malloc, size)
        except cupy.cuda.memory.OutOfMemoryError:
            self.outcome.refused.add(request)
            return None
        return None if request in self.room.optional else pointer

    def new_array(self, lane, size, pinned=False):
        if not (pointer := self.request(lane, size, pinned)):
            return None
        array = Array(pointer, size, next(self.values), lane, lane, pinned=pinned)
        self.blocks.append(array)
        if self.captures(lane):
            array.home, array.graph = None, self.capture
        elif not pinned:
            for event in self.debts_of(lane, self.paid.get(lane, 0)):
                lane.wait(event)
            self.paid[lane] = len(self.debts)
        lane.run(self.write, array, lane)
        lane.run(self.queue_read, array, lane)
        if not array.graph:
            array.written = array.readers[lane] = lane.mark()
        return array

    def read(self, array, lane, record=False):
        lane.wait(array.written)
        lane.run(self.queue_read, array, lane)
        array.readers[lane] = lane.mark()
        if record and not array.pinned and hasattr(self.pool, "record_stream"):
            lane.run(self.pool.record_stream, array.pointer, lane.stream)
            array.recorded.add(lane)

    def release(self, array, lane, in_callback=None):
        """Drops the array under the lane's stream, or hands it to a callback there."""
        self.blocks.remove(array)
        self.make_way_for_a_graph(array.size)
        for graph in self.graphs:
            if graph is array.graph is self.capture:
                graph.has_temporaries = True
            elif graph is array.graph or array in graph.inputs:
                graph.borrowed.add(array.origin)
        for reader, event in array.readers.items():
            if array.pinned and not (in_callback and reader is lane):
                event.synchronize()  # that pool hands pinned memory out again at once
            elif reader not in array.recorded and not (in_callback and reader is lane):
                self.debts.append((array.origin, event))
        box, array.pointer, array.written, array.readers = [array.pointer], None, None, {}
        if in_callback:
            lane.run(lane.stream.launch_host_func, in_callback, box)
            self.callbacks.append((lane.mark(), array.size))
        else:
            lane.run(box.clear)

    def overtake(self, lane, size, pinned=False):
        """Asks for what was just freed, and writes it ahead of all other streams: then a missing order shows."""
        if lane in self.lanes and self.may_allocate(lane) and (array := self.new_array(lane, size, pinned)):
            lane.finish()
            self.release(array, lane)

    def close_lane(self, lane):
        self.debts.append((lane, lane.mark()))
        self.lanes.remove(lane)
        lane.close()

    # Graphs

    def end_capture(self):
        graph, lane, self.capture = self.capture, self.capture.lanes[0], None
        if graph.by_runtime:
            graph.executable = lane.run(lambda: RuntimeGraph(runtime.streamEndCapture(lane.stream.ptr)))
        else:
            graph.executable = lane.run(lane.stream.end_capture)
        if self.owes_trim:
            self.outcome.trims.add(self.number)
        self.owes_trim = False
        return graph

    def drop_graph(self, graph):
        self.graphs.remove(graph)
        if graph.launched:
            self.debts += [(origin, graph.launched) for origin in {*graph.borrowed, graph.lanes[0]}]
        graph.executable = graph.ready = graph.launched = None

    # Steps

    @step(3, on=PICKS, size=SIZES, pinned=[False] * 5 + [True], finish=SELDOM)
    def allocate(self, on, size, pinned, finish):
        if (lane := self.lane(on, self.may_allocate)) and self.new_array(lane, size, pinned) and finish:
            lane.finish()

    @step(on=PICKS, sizes=several(SIZES, 1, 3))
    def use_temporaries(self, on, sizes):
        if lane := self.lane(on, self.may_allocate):
            for array in filter(None, [self.new_array(lane, size) for size in sizes]):
                self.release(array, lane)

    @step(2, which=PICKS, on=PICKS, record=SELDOM)
    def read_elsewhere(self, which, on, record):
        array = pick(which, self.blocks)
        if array and (lane := self.lane(on, lambda lane: self.may_read(array, lane))):
            self.read(array, lane, record)

    @step(4, which=PICKS, place=PLACES, on=PICKS, reader=PICKS, record=SELDOM, heir=maybe(PICKS))
    def drop(self, which, place, on, reader, record, heir):
        if not (array := pick(which, self.blocks)):
            return
        if last := self.lane(reader, lambda lane: self.may_read(array, lane)):
            self.read(array, last, record)
        if place == "its stream" and array.origin in self.lanes:
            self.release(array, array.origin)
        elif "callback" in place and last:
            self.release(array, last, list.clear if place == "a callback" else drop_in_a_collection)
            if on % 2:
                last.finish()
        else:
            self.release(array, pick(on, self.lanes))
        self.overtake(array.origin if heir is None else self.lane(heir), array.size, array.pinned)

    @step(on=PICKS, other=maybe(PICKS))
    def synchronise(self, on, other):
        lane = self.lane(on)
        if lane and other is None:
            lane.finish()
        elif lane:
            lane.wait(self.lane(other).mark())

    @step(old=PICKS, new=maybe(LANES), size=SIZES)
    def replace_stream(self, old, new, size):
        """The driver gives the new stream the handle of the old one, whose work may still be queued."""
        if lane := self.lane(old):
            if len(self.lanes) > 2:
                self.close_lane(lane)
            if len(self.lanes) < MOST_LANES:
                self.lanes.append(Lane(*new or (lane.kind, lane.device, bool(lane.thread))))
                self.overtake(self.lanes[-1], size)

    @step(0.5, kind=LANES, size=SIZES, count=range(2, 7), finish=OFTEN)
    def run_tasks_on_streams_of_their_own(self, kind, size, count, finish):
        for _ in range(count):
            self.lanes.append(lane := Lane(*kind))
            if not self.runs(lane):
                return
            if self.may_allocate(lane) and (array := self.new_array(lane, size)):
                self.release(array, lane)
            if finish:
                lane.finish()
            self.close_lane(lane)

    @step(0.7, on=PICKS, by_runtime=SELDOM, inputs=several(PICKS, 0, 2), made=several(SIZES, 0, 3), end=OFTEN)
    def capture_a_graph(self, on, by_runtime, inputs, made, end):
        lane = self.lane(on, lambda lane: lane.kind != "legacy" and self.may_allocate(lane))
        if self.capture or not lane:
            return
        self.capture = graph = SloppyGraph([lane], ready=[lane.mark()], by_runtime=by_runtime)
        self.graphs.append(graph)
        for _, size in self.callbacks:
            self.make_way_for_a_graph(size)
        if by_runtime:
            lane.run(runtime.streamBeginCapture, lane.stream.ptr, runtime.streamCaptureModeRelaxed)
        else:
            lane.run(lane.stream.begin_capture)
        arrays = [each for each in self.blocks if each.origin.device == lane.device and not (each.pinned or each.graph)]
        for number in inputs if arrays else ():
            array = pick(number, arrays)
            graph.inputs.append(array)
            graph.ready.append(array.written)
            if number % 2:  # a workspace
                lane.run(self.write, array, lane)
            lane.run(self.queue_read, array, lane)
        for index, size in enumerate(made):
            if (array := self.new_array(lane, size)) and index % 2 == 0:
                self.release(array, lane)
        if end:
            self.end_capture()

    @step(which=PICKS, on=PICKS, forget=EITHER, heir=PICKS, then=["keep", "finish", "drop"])
    def launch(self, which, on, forget, heir, then):
        """With `forget`, the graph's inputs have gone out of scope, and another stream wants as much memory."""
        if not (graph := self.end_capture() if self.capture else pick(which, self.graphs)):
            return
        for array in [array for array in self.blocks if forget and array in graph.inputs]:
            self.release(array, pick(heir, self.lanes))
            if other := self.lane(heir, self.may_allocate):
                self.new_array(other, array.size)
                other.finish()
        lane = self.lane(on, lambda lane: lane.device == graph.lanes[0].device)
        if lane and not graph.stale:
            for event in [*graph.ready, graph.launched, *self.debts_of(graph.lanes[0])]:
                lane.wait(event)
            outputs = [array for array in self.blocks if array.graph is graph]
            for event in [event for array in outputs for event in array.readers.values()]:
                lane.wait(event)  # a result may lie where a temporary did
            self.queue_launch(graph, lane)
            graph.launched = lane.mark()
            for array in outputs:
                array.home, array.written = lane, graph.launched
            for array in self.blocks:
                if array in outputs or array in graph.inputs:
                    array.readers[graph] = graph.launched
            if then == "finish":
                lane.finish()
        if then == "drop" or graph.stale:
            self.drop_graph(graph)

    @step(0.7, on=PICKS, what=["all", "all", "its stream", "pinned"])
    def trim(self, on, what):
        lane = pick(on, self.lanes)
        self.before_a_trim(None if what == "pinned" else lane.device)
        self.outcome.trims.add(self.number)
        self.owes_trim |= bool(self.capture)
        pool = self.pinned_pool if what == "pinned" else self.pool
        lane.run(pool.free_all_blocks, *[lane.stream] * (what == "its stream"))

    # Running

    def post_receives(self):
        """The simulator runs a stream's work only when something waits for it, which on a GPU would never return."""
        while self.unposted:
            device = self.unposted.pop()
            self.blocked[device].stream.launch_host_func(self.unposted.append, device)

    def check(self):
        self.compare_reads()
        violations = sim.violations()
        assert not violations, violations

    def run(self, steps):
        for self.number, (name, arguments) in enumerate(steps):
            self.post_receives()
            getattr(self, name)(**arguments)
            self.outcome.hangs |= {(self.number, device) for device in self.unposted}
            self.check()
        if self.capture:
            self.end_capture()
        for lane in reversed(self.lanes):
            lane.finish()
        sim.drain()
        for array in self.blocks:
            if lane := self.lane(0, lambda lane, array=array: self.may_read(array, lane)):
                self.read(array, lane)
        sim.drain()
        self.check()
        assert not self.reads
        self.outcome.peaks = tuple(sim.peak_bytes(device) - self.before[device] for device in DEVICES)

    def close(self):
        """Drops all but the pools, and trims those. Returns what the driver has not got back."""
        if self.capture:
            with contextlib.suppress(runtime.CUDARuntimeError):
                self.end_capture()
        for graph in list(self.graphs):
            self.drop_graph(graph)
        sim.drain()
        for array in self.blocks:
            array.pointer, array.written, array.readers = None, None, {}
        for lane in self.lanes + self.blocked:
            lane.close()
        self.debts, self.callbacks = [], []
        gc.collect()
        sim.drain()
        for device in DEVICES:
            with cupy.cuda.Device(device):
                self.pool.free_all_blocks()
        self.pinned_pool.free_all_blocks()
        left = {name: count for name, count in self.leaks().items() if name in (*DEVICES, "pinned", "streams")}
        is_cupools = hasattr(self.pool, "record_stream")
        self.pool = self.pinned_pool = None  # a pool may keep its events and addresses for as long as it lives
        gc.collect()
        left |= self.leaks() if is_cupools else {}  # with none of its pools open, cupool's watch keeps a spare event
        runtime.freeHost(self.scratch)
        self.ballast.clear()
        set_peer_access(False)
        return left


def cupys_pools():
    return cupy.cuda.MemoryPool(), cupy.cuda.PinnedMemoryPool()


def run(script, make_pools, room):
    program = SloppyProgram(make_pools, room, **script.setup)
    try:
        program.run(script.steps)
    except Exception as error:
        program.outcome.faults.append(f"in step {program.number}: {''.join(traceback.format_exception(error))}")
    if left := program.close():
        program.outcome.faults.append(f"a leak of {left}")
    program.outcome.faults += sim.violations()
    return program.outcome


def run_on_cupys_pool(script, fullness):
    """Gives its outcome and its room, which is ample, or a share of the most that it takes with ample room."""
    share = {"roomy": None, "full": 1, "short": 2 / 3}[fullness]
    outcome = run(script, cupys_pools, Room())
    if share is None or outcome.faults:
        return outcome, Room()
    room = Room(tuple(max(int(peak * share) // PAGE, 1) * PAGE for peak in outcome.peaks), short=True)
    outcome = run(script, cupys_pools, room)
    return outcome, replace(room, optional=outcome.refused)


def differences(script, make_pools, theirs, room):
    """What goes wrong on these pools, given what happened on CuPy's."""
    ours = run(script, make_pools, replace(room, grows=True))
    if ours.refused - theirs.refused and not ours.faults:  # cupool promises to need at most 3% more, in whole pages
        sizes = tuple(size + -(-size * 3 // 100 // PAGE) * PAGE for size in room.sizes)
        ours = run(script, make_pools, replace(room, sizes=sizes, grows=True))
    found = list(ours.faults)
    if refused := ours.refused - theirs.refused:
        found.append(f"out of memory in step {min(refused)[0]}, for {min(refused)[-1]} bytes of {room.sizes}")
    if hangs := {hang for hang in ours.hangs - theirs.hangs if hang[0] not in ours.trims}:
        found.append("a hang in step {}, behind the receive on GPU {}".format(*min(hangs)))
    return found
