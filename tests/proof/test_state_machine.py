"""Random correct programs on every backend. CUPOOL_TEST_EXAMPLES and CUPOOL_TEST_SEED make the long setting."""

import gc
import math
import os

import cupy
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from proof.program import BACKENDS, KINDS, MIB, MODES, Program

import cupool
from cupool import sim

EXAMPLES = int(os.environ.get("CUPOOL_TEST_EXAMPLES", "100"))
SEED = int(os.environ.get("CUPOOL_TEST_SEED", "0"))
# Shrinking a failure takes minutes, so only the long setting does it.
PHASES = [Phase.generate, Phase.shrink] if "CUPOOL_TEST_EXAMPLES" in os.environ else [Phase.generate]

# A step picks among whatever is legal at the time, so that no draw is wasted and a failure still shrinks.
picks = st.integers(0, 23)
often = st.sampled_from([True, True, False])
sizes = st.sampled_from([1, 513, 70_000, MIB, MIB + 1, 3 * MIB, 8 * MIB, 9 * MIB + 5, 16 * MIB, 22 * MIB])
lanes = st.tuples(st.sampled_from(KINDS), st.sampled_from([0, 0, 0, 0, 1]), st.sampled_from([False, False, True]))


def pick(number, choices):
    return choices[-1 - number % len(choices)] if choices else None


class Machine(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        # A pool that is short of memory collects garbage, and would walk Hypothesis's growing history each time.
        gc.collect()
        gc.freeze()
        self.backend, self.program, self.broken = backend, None, True

    @initialize(
        capacity=st.sampled_from([32 * MIB, 48 * MIB, 96 * MIB, 1024 * MIB]),
        streams=st.sampled_from(["lazy", "lazy", "lazy", "busy"]),
        cache_limit=st.sampled_from([None, None, None, 0, 12 * MIB]),
        slack=st.sampled_from([0.01, 0, math.inf]),
        overflow=st.sampled_from([None, None, 12 * MIB, 200 * MIB]),
        ballast=st.sampled_from([0, 8192 * MIB]),
        driver=st.sampled_from([13000, 13000, 13000, 12040]),
        first_lanes=st.lists(lanes, min_size=2, max_size=4),
    )
    def start(self, capacity, streams, cache_limit, slack, overflow, ballast, driver, first_lanes):
        """A large device with ballast has as little room as a small one, but chunks of several pages to compact."""
        sim.configure(capacity=capacity + ballast, streams=streams, driver_version=driver)
        self.ballast = []
        for device in range(2):
            with cupy.cuda.Device(device):
                self.ballast.append(cupy.cuda.Memory(ballast))
        options = {"cache_limit": cache_limit} | ({} if self.backend == "pinned" else {"slack": slack})
        if self.backend == "vmm":
            options |= {"overflow": overflow, "compact": "always"}
        if self.backend in ("pinned", "managed"):  # the device's size does not bound these
            options["limit"] = capacity
        self.capacity, self.program = capacity, Program(self.backend, **options)
        for lane in first_lanes:
            self.program.add_lane(*lane)

    def lane(self, number, condition=lambda lane: True):
        return pick(number, list(filter(condition, self.program.lanes)))

    def try_allocate(self, lane, size):
        program = self.program
        part = program.part(lane.device)
        held, limit = part.total_bytes(), part.get_limit()
        try:
            block = program.allocate(lane, size)
        except cupy.cuda.memory.OutOfMemoryError:
            in_the_way = program.blocks_on(lane.device) or program.graphs
            assert in_the_way or size + 512 > (limit or self.capacity), "an empty pool refused a size that fits"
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

    @rule(on=picks, size=sizes, finished=st.none() | picks, eager=st.booleans())
    def allocate(self, on, size, finished, eager):
        if finished is not None:
            self.lane(finished).finish()
        if lane := self.lane(on, lambda lane: not self.program.is_barred(lane)):
            (self.overtake if eager else self.try_allocate)(lane, size)

    @rule(on=picks, sizes=st.lists(sizes, min_size=1, max_size=3))
    def use_temporaries(self, on, sizes):
        if lane := self.lane(on, lambda lane: not self.program.is_barred(lane)):
            for block in [self.try_allocate(lane, size) for size in sizes]:
                if block:
                    self.program.free(block, lane)

    @rule(which=picks, on=st.none() | picks, read_first=often, overtake=often)
    def free(self, which, on, read_first, overtake):
        if block := pick(which, self.program.blocks):
            self.release(block, block.home or self.lane(0) if on is None else self.lane(on), read_first, overtake)

    @rule(which=picks, on=picks, then_free=often)
    def read_with_record_stream(self, which, on, then_free):
        program = self.program
        block = pick(which, program.blocks)
        if block and (lane := self.lane(on, lambda lane: lane is not block.home and program.may_read(block, lane))):
            program.read(block, lane)
            if then_free:
                self.release(block, block.home or lane, overtake=True)

    @rule(on=picks, other=st.none() | picks)
    def synchronise(self, on, other):
        lane = self.lane(on, self.program.runs)
        if lane and other is None:
            lane.finish()
        elif lane:
            lane.wait(self.lane(other, self.program.runs).mark())

    @rule(old=picks, heir=picks, new=st.none() | lanes, size=sizes)
    def replace_stream(self, old, heir, new, size):
        """The driver gives the new stream the handle of the old one, if that was destroyed."""
        program, lane = self.program, self.lane(old)
        if not program.capture:
            if block := self.try_allocate(lane, size):
                program.free(block, lane)
            program.drop_lane(lane, self.lane(heir, lambda other: other is not lane))
        if len(program.lanes) < 6:
            self.overtake(program.add_lane(*new or (lane.kind, lane.device, bool(lane.thread))), size)

    @rule(on=picks, mode=st.sampled_from(MODES), inputs=st.lists(picks, max_size=2), made=st.lists(sizes, max_size=3))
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

    @rule(which=picks, on=picks, then=st.sampled_from(["keep", "finish", "drop"]))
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

    @rule(on=picks, how=st.sampled_from(["all", "stream", 0, 5 * MIB + 512, 24 * MIB]))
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

    @rule(on=picks, size=sizes, other=picks, heir=picks)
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

    @precondition(lambda self: self.backend == "vmm")
    @rule(on=picks, how=st.sampled_from(["compact", "offload", "restore"]), which=st.lists(picks, max_size=2))
    def move_live_memory(self, on, how, which):
        program, lane = self.program, self.lane(on)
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
            assert pointers or how == "compact" or (now.held_bytes if how == "offload" else now.host_bytes) <= 0

    @invariant()
    def all_is_well(self):
        self.broken = True
        self.program.check()
        self.broken = False

    def teardown(self):
        if self.program is None:
            return
        try:
            if not self.broken:
                self.program.finish()
        finally:
            left, violations = self.program.close(), sim.violations()
            self.ballast.clear()
        assert self.broken or (left, violations) == ({}, []), (left, violations)


@pytest.mark.filterwarnings("ignore:.*overflow to host memory")
@pytest.mark.timeout(max(600, EXAMPLES))
@pytest.mark.parametrize("backend", BACKENDS)
def test_random_programs_keep_their_data(sim, backend):
    options = settings(
        max_examples=EXAMPLES,
        stateful_step_count=60,
        deadline=None,
        database=None,
        phases=PHASES,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(SEED + BACKENDS.index(backend))(lambda: Machine(backend)), settings=options)
    gc.unfreeze()  # the history is garbage now
    gc.collect()
    gc.freeze()
