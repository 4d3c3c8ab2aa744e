"""Where a replay runs, and who counts there: the simulator, or a GPU."""

import abc
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from cupool import sim
from cupool._cupy import binding
from cupool._util.errors import DriverError
from cupool.cli import _probe
from cupool.cli._bench._contenders import Contender, OpenPool

Counts = tuple[int | None, int | None]
Switch = Callable[[], object]
PAGE = 2 * 2**20
ROOMY = 80 * 2**30
PROFILES = ("optimistic", "typical", "slow", "blocking")


class Machine(abc.ABC):
    simulated: bool
    name: str
    has_cupy = True
    clock: Callable[[], float]

    @abc.abstractmethod
    def room(self) -> int:
        """The most bytes that a pool could have."""

    def roomy(self, live: int) -> int | None:
        """The capacity that stands for plenty of memory, where that is not all the room there is."""
        return None

    @abc.abstractmethod
    def fresh(self, contender: Contender, capacity: int | None) -> contextlib.AbstractContextManager[OpenPool]:
        """A new pool that can have `capacity` bytes, or all the room there is. The readings below start from 0."""

    @abc.abstractmethod
    def held(self) -> int: ...

    @abc.abstractmethod
    def peak(self) -> int | None:
        """The most that `held` has been, or None if that takes watching."""

    @abc.abstractmethod
    def counts(self, pool: OpenPool) -> Counts:
        """Mappings and waits."""

    @abc.abstractmethod
    def catch_up(self) -> None:
        """Let every stream finish its work."""

    @abc.abstractmethod
    def queue_work(self) -> None:
        """On a GPU that lags, make the current stream busy, as the program would. Call it inside `streams`."""

    @abc.abstractmethod
    def advance(self, seconds: float) -> None:
        """Let the time pass that the program's kernels would take, without counting it."""

    @abc.abstractmethod
    def modelled_seconds(self) -> float | None:
        """What driver calls have cost, where `clock` leaves that out."""

    def paced_by_program(self) -> "Machine":
        """This machine, for a trace that says when its program waited for the GPU."""
        return self

    @contextlib.contextmanager
    def streams(self, count: int) -> Iterator[list[Switch]]:
        """The default stream and `count - 1` new ones, each as the call that makes it current."""
        if not self.has_cupy:
            yield [lambda: None] * count
            return
        cuda = binding.module().cuda
        before = cuda.get_current_stream()
        try:
            yield [cuda.Stream.null.use, *(cuda.Stream(non_blocking=True).use for _ in range(count - 1))]
        finally:
            before.use()


class Simulator(Machine):
    """Every reading is the simulated driver's own, so no pool is taken at its word."""

    simulated = True
    name = "simulator"
    clock = time.thread_time
    _PLENTY = 4 * 2**40

    def __init__(self, busy: bool = False, costs: str = "free", lazy: bool = False) -> None:
        """`costs` is "free" or one of PROFILES. `lazy` is for programs, which say when they wait for the GPU."""
        self._lags = busy or lazy
        self._costs = costs
        self._base = 0
        self._scratch = 0  # the address that queued work writes to
        self._options: dict[str, Any] = {
            "streams": "busy" if busy else "lazy" if lazy else "eager",
            "costs": None if costs == "free" else costs,
        }
        self.has_cupy = _probe.start_simulator(capacity=self._PLENTY, data=False, streams=self._options["streams"])

    def room(self) -> int:
        return self._PLENTY

    def roomy(self, live: int) -> int | None:
        """A real GPU's size, since cupool sizes its chunks by the device."""
        return ROOMY if 2 * live <= ROOMY else None

    @contextlib.contextmanager
    def fresh(self, contender: Contender, capacity: int | None) -> Iterator[OpenPool]:
        self._base = sim.held_bytes()
        sim.configure(capacity=self._base + (capacity or self._PLENTY), **self._options)
        try:
            with contender.open(0) as pool:
                sim.reset()
                yield pool
        finally:
            sim.configure(capacity=self._PLENTY)
            if broken := sim.violations():
                raise DriverError(f"{contender.name} broke a rule of the driver: {broken[0]}")

    def held(self) -> int:
        return sim.held_bytes() - self._base

    def peak(self) -> int:
        return sim.peak_bytes() - self._base

    def counts(self, pool: OpenPool) -> Counts:
        calls = sim.calls()
        return calls["cuMemMap"] + calls["cuMemAlloc"] + calls["cuMemAllocManaged"], sim.waits()

    def catch_up(self) -> None:
        sim.drain()

    def paced_by_program(self) -> "Simulator":
        return Simulator(costs=self._costs, lazy=True)

    def advance(self, seconds: float) -> None:
        sim.advance(seconds)

    def modelled_seconds(self) -> float:
        return sim.driver_seconds()

    @contextlib.contextmanager
    def streams(self, count: int) -> Iterator[list[Switch]]:
        with super().streams(count) as switches:
            if not (self._lags and self.has_cupy):
                yield switches
                return
            runtime = binding.module().cuda.runtime
            self._scratch = runtime.hostAlloc(1, 0)
            try:
                yield switches
            finally:
                runtime.freeHost(self._scratch)
                self._scratch = 0

    def queue_work(self) -> None:
        if self._scratch:
            cuda = binding.module().cuda
            cuda.runtime.memsetAsync(self._scratch, 0, 1, cuda.get_current_stream().ptr)


class Gpu(Machine):
    """CuPy's current device. A smaller one is imitated by a limit, since ballast would starve its other users."""

    simulated = False
    clock = time.perf_counter

    def __init__(self) -> None:
        self._runtime = binding.module().cuda.runtime
        try:
            self._base = self.room()
            self.name = _probe.describe_device(self._runtime.getDevice()).name
        except self._runtime.CUDARuntimeError as error:
            raise DriverError(f"CuPy cannot use the GPU ({error}). Run `cupool doctor`, or pass --simulate.") from error

    def room(self) -> int:
        return int(self._runtime.memGetInfo()[0])

    def fresh(self, contender: Contender, capacity: int | None) -> contextlib.AbstractContextManager[OpenPool]:
        self._base = self.room()
        return contender.open(capacity or 0)

    def held(self) -> int:
        return self._base - self.room()

    def peak(self) -> None:
        return None

    def counts(self, pool: OpenPool) -> Counts:
        return pool.counts()

    def catch_up(self) -> None:
        self._runtime.deviceSynchronize()

    def queue_work(self) -> None:
        """No kernel is launched, so the GPU stays idle."""

    def advance(self, seconds: float) -> None:
        """A real clock cannot be moved, so the pools see a program that does nothing but allocate."""

    def modelled_seconds(self) -> None:
        return None


def choose(simulate: bool = False, busy: bool = False, costs: str = "free") -> Machine:
    """The GPU if CuPy can drive one, unless the options need the simulator."""
    if simulate or busy or sim.enabled() or not _probe.cupy_is_installed() or _probe.driver_problem():
        return Simulator(busy, costs)
    return Gpu()
