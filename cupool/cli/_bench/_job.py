"""What a program in the benchmark runs on: a pool, and the simulator's clock."""

from collections.abc import Callable
from typing import Any

from cupool import sim
from cupool._cupy import binding
from cupool.cli._bench._contenders import OpenPool

_BYTES_PER_SECOND = 3e12
_SHORTEST_KERNEL = 5e-6


def least_gpu_seconds(size: int) -> float:
    """The time that no GPU beats for an array: it is written once and read once."""
    return max(2 * size / _BYTES_PER_SECOND, _SHORTEST_KERNEL)


class Array:
    """A block, counted as live until it is dropped."""

    __slots__ = ("_job", "memory", "size", "stream")

    def __init__(self, job: "Job", memory: Any, size: int, stream: int) -> None:
        self._job = job
        self.memory, self.size, self.stream = memory, size, stream
        job.live_bytes += size

    def __del__(self) -> None:
        self._job.live_bytes -= self.size


class Job:
    """Gives a program its arrays, and notes what it asked for."""

    def __init__(self, pool: OpenPool) -> None:
        self._pool = pool
        self.cuda = binding.module().cuda
        self.kept: list[Array] = []
        """Arrays that outlive a part of the program."""
        self.live_bytes = self.peak_live_bytes = 0
        self.gpu_seconds = 0.0
        self.crosses_streams = False

    def array(self, size: int) -> Array:
        """A new array, with work queued on it on the current stream."""
        array = Array(self, self._pool.allocate(size), size, self.cuda.get_current_stream().ptr)
        array.memory.memset_async(0, 1)
        self.peak_live_bytes = max(self.peak_live_bytes, self.live_bytes)
        seconds = least_gpu_seconds(size)
        self.gpu_seconds += seconds
        sim.advance(seconds)
        return array

    def use(self, array: Array) -> None:
        """Queue more work on it, on the current stream."""
        self.crosses_streams |= self.cuda.get_current_stream().ptr != array.stream
        array.memory.memset_async(0, 1)

    def trim(self) -> None:
        """Call `free_all_blocks`."""
        self._pool.trim()


Program = Callable[[Job], None]
