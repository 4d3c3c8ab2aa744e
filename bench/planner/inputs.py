"""Seeded inputs for the planner's benchmark, in the families of the public ones. Rows are (lower, upper, size)."""

import random
from collections.abc import Callable

Rows = list[tuple[int, int, int]]


def tiling(rng: random.Random, count: int, keep: float = 0.93) -> Rows:
    """A full arena cut into interlocking rectangles, of which a few are dropped. A plan of 1 MiB exists."""
    tiles = [(0, 1024, 0, 1024)]
    while len(tiles) < count / keep:
        weights = [((t1 - t0) * (a1 - a0)) ** 0.5 for t0, t1, a0, a1 in tiles]
        index = rng.choices(range(len(tiles)), weights)[0]
        t0, t1, a0, a1 = tiles[index]
        if t1 - t0 < 3 or a1 - a0 < 3:
            continue
        (s, t), (a, b) = sorted(rng.sample(range(t0 + 1, t1), 2)), sorted(rng.sample(range(a0 + 1, a1), 2))
        pinwheel = [(t0, t, a0, a), (t, t1, a0, b), (s, t1, b, a1), (t0, s, a, a1), (s, t, a, b)]
        cuts = [[(t0, s, a0, a1), (s, t1, a0, a1)], [(t0, t1, a0, a), (t0, t1, a, a1)], pinwheel]
        tiles[index : index + 1] = rng.choice(cuts)
    return [(t0, t1, (a1 - a0) * 1024) for t0, t1, a0, a1 in rng.sample(tiles, count)]


def training(rng: random.Random, count: int) -> Rows:
    """A forward pass whose activations are kept for a backward pass, with temporaries and a few very large tensors."""
    width = rng.choice([1280, 2560, 4096]) * 4096
    shapes = [width * factor // 4 for factor in (1, 2, 4, 4, 4, 8, 16)] + [4096, 16384, width // 512]
    layers = max(count // 150, 4)
    steps = count // layers // 2
    layer = [(rng.choice(shapes), rng.random() < 0.2, rng.choice([2, 2, 3, 4, 9, 30])) for _ in range(2 * steps)]
    turn = layers * steps + 8
    rows = [(turn - 8 + i, turn - 8 + i + rng.randint(3, 6), rng.randint(20, 50) * width) for i in range(6)]
    for now in range(layers * steps):
        size, saved, life = layer[now % steps]
        rows.append((now, 2 * turn - now + rng.randrange(steps) if saved else now + life, size + rng.choice([0, 4])))
        size, gradient, life = layer[steps + now % steps]
        rows.append((turn + now, 2 * turn + rng.randrange(steps) if gradient else turn + now + life, size // 2))
    return rows


def program(rng: random.Random, count: int) -> Rows:
    """A compiled graph: a few dozen sizes over six orders of magnitude, and lifetimes with a long tail."""
    shapes = [int(2 ** rng.uniform(6, 28)) + 1 for _ in range(60)]
    rows = []
    for now in range(count):
        life = int(count ** rng.random()) if rng.random() < 0.2 else rng.randint(1, 3)
        rows.append((now, now + 1 + life, rng.choice(shapes)))
    return rows


def scatter(rng: random.Random, count: int) -> Rows:
    """Unrelated sizes and lifetimes, about fifty alive at once."""
    starts = (rng.randrange(count) for _ in range(count))
    return [(start, start + rng.randint(1, 100), rng.randint(1, 1 << 20)) for start in starts]


FAMILIES: dict[str, tuple[Callable[[random.Random, int], Rows], list[int]]] = {
    "tiling": (tiling, [150, 250, 400]),
    "training": (training, [1000, 20_000]),
    "program": (program, [800, 60_000]),
    "scatter": (scatter, [300, 20_000]),
}


def generate(seed: int) -> dict[str, Rows]:
    return {
        f"{name}_{count}_seed{seed}": make(random.Random(f"{name}{count}{seed}"), count)
        for name, (make, counts) in FAMILIES.items()
        for count in counts
    }
