"""The kinds of phase that real CuPy programs are made of, from which the search composes programs.

A phase leaves its survivors in `job.kept`. `spread` is in percent: sizes are drawn from that far below `size` up to it.
"""

import collections
import random
from collections.abc import Callable
from typing import Any

from cupool.cli._bench._job import Array, Job


def _sizes(size: int, spread: int) -> Callable[[], int]:
    dice = random.Random(spread)
    return lambda: max(1, int(size * (1 - dice.random() * spread / 100)))


def one_array(job: Job, size: int, keep: bool) -> None:
    array = job.array(size)
    if keep:
        job.kept.append(array)


def loop(job: Job, size: int, spread: int, width: int, steps: int, result: int, trim_every: int) -> None:
    """Each step has `width` inputs, a chain of temporaries, and keeps `result` bytes, unless that is 0."""
    draw = _sizes(size, spread)
    for step in range(1, steps + 1):
        batch = draw()
        inputs = [job.array(batch * (1 + index % 2)) for index in range(width)]
        for index in range(width):
            inputs[index] = job.array(batch)
        if result:
            job.kept.append(job.array(result))
        del inputs
        if trim_every and step % trim_every == 0:
            job.trim()


def thumbnails(job: Job, size: int, spread: int, count: int, ratio: int) -> None:
    """Large arrays are made together with small ones, and only the small ones stay."""
    draw = _sizes(size, spread)
    images = []
    for _ in range(count):
        images.append(job.array(draw()))
        job.kept.append(job.array(images[-1].size // ratio + 1))


def load(job: Job, size: int, spread: int, count: int, every: int) -> None:
    """Many arrays are made, and one in `every` stays."""
    draw = _sizes(size, spread)
    job.kept += [job.array(draw()) for _ in range(count)][::every]


def mass_free(job: Job, every: int) -> None:
    """One survivor in `every` stays, or with 0 none."""
    job.kept[:] = job.kept[::every] if every else []


def trim(job: Job) -> None:
    job.trim()


def synchronize(job: Job) -> None:
    job.cuda.runtime.deviceSynchronize()


def grow(job: Job, size: int, count: int, steps: int, keep: bool) -> None:
    """`count` arrays each grow to `size` by concatenation, as a list of results or a transformer's cache does."""
    piece = size // steps + 1
    arrays = [job.array(piece) for _ in range(count)]
    for step in range(2, steps + 1):
        for index in range(count):
            addition = job.array(piece)
            arrays[index] = job.array(step * piece)
            del addition
    if keep:
        job.kept += arrays


def stack(job: Job, size: int, spread: int, count: int, steps: int, overlap: bool) -> None:
    """Each step makes tiles and then one array of their total size, with `overlap` while they are still alive."""
    draw = _sizes(size, spread)
    for _ in range(steps):
        tiles = [job.array(draw()) for _ in range(count)]
        total = sum(tile.size for tile in tiles)
        if not overlap:
            tiles.clear()
        job.array(total)
        del tiles


def cache(job: Job, size: int, spread: int, count: int, steps: int, oldest_first: bool) -> None:
    """A cache of `count` arrays, in which each step replaces the oldest or any."""
    draw, dice = _sizes(size, spread), random.Random(0)
    entries = [job.array(draw()) for _ in range(count)]
    for step in range(steps):
        entries[step % count if oldest_first else dice.randrange(count)] = job.array(draw())


def train(job: Job, size: int, spread: int, count: int, steps: int) -> None:
    """A forward pass keeps the activations of `count` layers, and a backward pass frees them in reverse."""
    draw = _sizes(size, spread)
    for _ in range(steps):
        batch, saved = draw(), []
        for layer in range(count):
            scratch = job.array(batch * (1 + layer % 3))
            saved.append(job.array(batch * (1, 4, 1)[layer % 3] // 2 + 1))
            del scratch
        gradient = job.array(batch)
        while saved:
            gradient = job.array(saved[-1].size)
            saved.pop()
        del gradient


def prefetch(job: Job, size: int, spread: int, depth: int, steps: int, scratch: bool) -> None:
    """One stream uploads and the default stream computes, at most `depth` batches behind."""
    draw = _sizes(size, spread)
    upload, compute = job.cuda.Stream(non_blocking=True), job.cuda.Stream.null
    in_flight: collections.deque[tuple[Array, Any]] = collections.deque()
    for _ in range(steps):
        with upload:
            batch = job.array(draw())
        compute.wait_event(upload.record())
        job.use(batch)
        if scratch:
            job.array(batch.size)
        in_flight.append((batch, compute.record()))
        del batch
        if len(in_flight) > depth:
            in_flight[0][1].synchronize()
            in_flight.popleft()
    compute.synchronize()


def workers(job: Job, size: int, spread: int, count: int, steps: int, sync_every: int) -> None:
    """`count` streams take tasks in turn. Every `sync_every` tasks, unless that is 0, the host waits for them."""
    draw = _sizes(size, spread)
    streams = [job.cuda.Stream(non_blocking=True) for _ in range(count)]
    for step in range(1, steps + 1):
        with streams[step % count]:
            task = [job.array(draw()), job.array(draw())]
            del task
        if sync_every and step % sync_every == 0:
            for stream in streams:
                stream.synchronize()
    synchronize(job)


def hand_over(job: Job, size: int, spread: int, count: int, steps: int) -> None:
    """`count` pairs of streams take turns to upload and compute. Events order them, and the host never waits."""
    draw = _sizes(size, spread)
    pairs = [(job.cuda.Stream(non_blocking=True), job.cuda.Stream(non_blocking=True)) for _ in range(count)]
    for step in range(steps):
        upload, compute = pairs[step % count]
        with upload:
            batch = job.array(draw())
        compute.wait_event(upload.record())
        with compute:
            job.use(batch)
        upload.wait_event(compute.record())
        del batch
    synchronize(job)


def new_streams(job: Job, size: int, spread: int, steps: int) -> None:
    """Each task makes a stream of its own, and waits for it."""
    draw = _sizes(size, spread)
    for _ in range(steps):
        with job.cuda.Stream(non_blocking=True) as stream:
            task = [job.array(draw()), job.array(draw())]
            stream.synchronize()
        del task
