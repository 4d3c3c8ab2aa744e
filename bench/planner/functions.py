"""When `@planned` helps: the memory and host time of four loops of real CuPy operations, on the simulator."""

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any

import cupy

import cupool
import cupool.sim
from bench import markdown
from cupool.plan import planned

STEPS = 40
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def diffuse(field: Any) -> Any:
    vertical = cupy.roll(field, 1, 0) + cupy.roll(field, -1, 0)
    horizontal = cupy.roll(field, 1, 1) + cupy.roll(field, -1, 1)
    return field + 0.1 * (vertical + horizontal - 4 * field)


def upsample(image: Any) -> Any:
    """Each level is larger than any array that was freed before it."""
    for _ in range(6):
        image = cupy.tanh(cupy.concatenate([image, image[: len(image) // 2]]))
    return image.sum(axis=0)


def one_size(wrap: Wrap) -> None:
    step, field = wrap(diffuse), cupy.zeros((4096, 4096), "f4")
    for _ in range(STEPS):
        field = step(field)


def many_sizes(wrap: Wrap) -> None:
    step, image = wrap(upsample), cupy.zeros((1024, 4096), "f4")
    for _ in range(STEPS):
        step(image)


def between_other_work(wrap: Wrap) -> None:
    step, field = wrap(diffuse), cupy.zeros((4096, 4096), "f4")
    for _ in range(STEPS):
        field = diffuse(step(field))


def changing_shapes(wrap: Wrap) -> None:
    step = wrap(diffuse)
    for number in range(STEPS):
        step(cupy.zeros((4096 - 16 * (number % 8), 4096), "f4"))


def measure(loop: Callable[[Wrap], None], wrap: Wrap, make_pool: Callable[[], Any]) -> tuple[int, float]:
    """The peak of bytes held, and the least CPU time of several runs, each on a new pool."""
    seconds = []
    for _ in range(7):
        pool = make_pool()
        cupool.sim.reset_peak()
        with cupy.cuda.using_allocator(pool.malloc):
            start = time.process_time()
            loop(wrap)
            seconds.append(time.process_time() - start)
        gc.collect()
        pool.free_all_blocks()
    return cupool.sim.peak_bytes(), min(seconds)


def row(loop: Callable[[Wrap], None]) -> list[str]:
    results = [
        measure(loop, wrap, make_pool)
        for make_pool in (cupy.cuda.MemoryPool, cupool.MemoryPool)
        for wrap in (lambda function: function, planned)
    ]
    peaks = [f"{held / 2**20:.0f}" for held, _ in results]
    return [loop.__name__.replace("_", " "), *peaks, f"{results[3][1] / results[2][1]:.1f}"]


def main(parser: argparse.ArgumentParser) -> None:
    parser.parse_args()
    cupool.sim.enable(data=False, streams="eager")
    titles = [
        "MiB held",
        "CuPy's pool",
        "with `@planned`",
        "cupool",
        "with `@planned`",
        "CPU time with ÷ without, on cupool",
    ]
    print(markdown.table(titles, map(row, (one_size, many_sizes, between_other_work, changing_shapes))))
