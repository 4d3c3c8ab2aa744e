"""Ordinary CuPy programs, reduced to their allocations. CuPy's own pool handles most of them well."""

import random

from cupool.cli._bench._job import Job, Program

MiB, GiB = 2**20, 2**30


def thumbnails(job: Job) -> None:
    """Load images and keep a thumbnail of each, then make one large array."""
    pairs = [(job.array(16 * MiB), job.array(1_865_956)) for _ in range(1200)]
    job.kept += [thumbnail for _, thumbnail in pairs]
    del pairs
    job.trim()
    job.array(8 * GiB)


def keep_some(job: Job) -> None:
    """Load tiles, keep one in eight, then make one large array."""
    job.kept += [job.array(4 * MiB) for _ in range(4000)][::8]
    job.array(12 * GiB)


def activations(job: Job) -> None:
    """A transformer's forward pass: small weights, then large blocks of which most are kept."""
    weights = [1.6875, 2.25, 2.25, 3.375] * 12 + [6.75] * 6 + [8.125]
    layer = [(1, 1), (1, 0), (1, 1), (3, 0), (1, 1), (1, 1), (4, 0), (4, 1), (1, 0), (1, 1), (4, 1), (4, 1)]
    job.kept += [job.array(int(size * MiB)) for size in weights]
    for _ in range(9):
        job.kept.append(job.array(int(2.25 * MiB)))
        for units, keep in layer:
            latest = job.array(units * 96 * MiB)  # a temporary lives until its successor exists
            if keep:
                job.kept.append(latest)


def trim_every_step(job: Job) -> None:
    """Much CuPy code ends each step with `free_all_blocks`."""
    for _ in range(300):
        a, b, c = (job.array(GiB) for _ in range(3))
        del a
        a = job.array(GiB)
        del a, b, c
        job.trim()


def tiles_then_stack(job: Job) -> None:
    """Each step works on many tiles, and then on one array of the same total size."""
    for _ in range(40):
        tiles = [job.array(MiB) for _ in range(2000)]
        del tiles
        job.array(2000 * MiB)


def widening_layers(job: Job) -> None:
    """Inference on one volume: the same few very large blocks in every step."""
    unit = 1753 * MiB
    state = job.array(unit * 13 // 16)
    for _ in range(60):
        x = job.array(unit)
        state = job.array(2 * unit)
        x = job.array(4 * unit)
        del state
        x = job.array(4 * unit)
        state = job.array(unit * 13 // 16)
        x = job.array(unit // 16)
        del x
    del state


def prefetch(job: Job) -> None:
    """Upload on a side stream and compute on the default one. The GPU is never more than one batch behind."""
    upload, compute = job.cuda.Stream(non_blocking=True), job.cuda.Stream.null
    previous = None
    for _ in range(400):
        with upload:
            batch = job.array(100 * MiB)
        compute.wait_event(upload.record())
        job.use(batch)
        done = compute.record()
        if previous:
            previous[1].synchronize()
        previous = batch, done


def varying_batches(job: Job) -> None:
    """Temporaries whose size changes in every step, and one small result kept from each."""
    dice = random.Random(1)
    for _ in range(2000):
        size = dice.randrange(50 * MiB, 600 * MiB)
        a, b = job.array(size), job.array(2 * size)
        a = job.array(size)
        job.kept.append(job.array(size // 200))
        del a, b


def one_array(job: Job) -> None:
    """The simplest program there is."""
    job.array(6 * GiB)


PROGRAMS: dict[str, Program] = {
    program.__name__: program
    for program in (
        thumbnails,
        keep_some,
        activations,
        trim_every_step,
        tiles_then_stack,
        widening_layers,
        prefetch,
        varying_batches,
        one_array,
    )
}
