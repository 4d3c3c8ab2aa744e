"""Programs composed of phases: drawn from a seed, printed as Python, and made simpler."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from bench.search import phases
from cupool.cli._bench._job import Job

KiB, MiB, GiB = 2**10, 2**20, 2**30
Phase = tuple[str, dict[str, Any]]
_COUNTS = ("steps", "count", "width", "depth")
_EXTRAS = ("spread", "result", "trim_every", "sync_every", "keep", "overlap", "scratch")


@dataclass(frozen=True)
class Composed:
    device: int
    phases: tuple[Phase, ...]

    def __call__(self, job: Job) -> None:
        for name, arguments in self.phases:
            getattr(phases, name)(job, **arguments)

    def source(self) -> str:
        lines = [f"DEVICE = {self.device // GiB} * 2**30", "def program(job):"]
        for name, arguments in self.phases:
            written = ["job", *(f"{key}={value!r}" for key, value in arguments.items())]
            lines.append(f"    {name}({', '.join(written)})")
        return "\n".join(lines)

    def simpler(self) -> Iterator["Composed"]:
        """Each program that is one step simpler, the boldest first."""
        for index in range(len(self.phases)):
            if len(self.phases) > 1:
                yield replace(self, phases=self.phases[:index] + self.phases[index + 1 :])
        for index, (name, arguments) in enumerate(self.phases):
            for key, value in _simpler_arguments(arguments):
                phase = name, arguments | {key: value}
                yield replace(self, phases=(*self.phases[:index], phase, *self.phases[index + 1 :]))


def _simpler_arguments(arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in arguments.items():
        if key in _EXTRAS and value:
            yield key, type(value)(0)
        if key in _COUNTS:
            yield from ((key, value // divisor) for divisor in (8, 2) if value >= divisor)
        if key == "size" and value > MiB and value % MiB:
            yield key, value // MiB * MiB


class _Dice(random.Random):
    def scale(self, low: float, high: float) -> int:
        """A whole number, with every order of magnitude as likely as the next."""
        return max(1, round(math.exp(self.uniform(math.log(low), math.log(high)))))

    def size(self, about: float) -> int:
        """Programs favour round sizes."""
        size = max(KiB, int(about))
        unit = self.choice([1, 1, MiB, 2 ** (size.bit_length() - 1)])
        return size // unit * unit or size

    def flip(self) -> bool:
        return self.random() < 0.5

    def phase(self, room: int) -> Phase:
        """One whose live arrays take up to about `room` bytes, in at most a few thousand allocations."""
        name = self.choice(
            [
                *("loop", "loop", "thumbnails", "load", "load", "one_array", "one_array", "mass_free", "trim"),
                *("grow", "stack", "cache", "train", "prefetch", "workers", "hand_over"),
                *("new_streams", "synchronize"),
            ]
        )
        spread, many, few = self.choice([0, 0, 10, 50, 90, 99]), self.scale(10, 2000), self.scale(1, 24)
        steps = self.scale(10, 500)

        def sized(pieces: float, **rest: Any) -> Phase:
            return name, {"size": self.size(room / pieces), "spread": spread, **rest}

        match name:
            case "one_array":
                return name, {"size": self.size(room), "keep": self.flip()}
            case "loop":
                width = self.scale(1, 6)
                result = self.choice([0, self.size(room / steps / self.scale(2, 200))])
                trim_every = self.choice([0, 0, 0, 1, 10])
                return sized(2 * width + 1, width=width, steps=steps, result=result, trim_every=trim_every)
            case "thumbnails":
                return sized(many, count=many, ratio=self.scale(4, 1000))
            case "load":
                return sized(many, count=many, every=self.choice([1, 2, 3, 8, 50]))
            case "mass_free":
                return name, {"every": self.choice([0, 2, 5, 20])}
            case "grow":
                size = self.size(room / (few + 1))
                return name, {"size": size, "count": few, "steps": min(steps, 1500 // few), "keep": self.flip()}
            case "stack":
                return sized(1.5 * many, count=many, steps=min(steps, 6000 // many), overlap=self.flip())
            case "cache":
                return sized(many + 1, count=many, steps=6 * steps, oldest_first=self.flip())
            case "train":
                return sized(few + 4, count=few, steps=min(steps, 1000 // few))
            case "prefetch":
                depth = self.randint(1, 4)
                return sized(depth + 2, depth=depth, steps=steps, scratch=self.flip())
            case "workers":
                return sized(2 * few, count=few, steps=steps, sync_every=self.choice([0, few, 50]))
            case "hand_over":
                return sized(8, count=self.randint(1, 3), steps=steps)
            case "new_streams":
                return sized(4, steps=steps)
        return name, {}


def from_seed(seed: int) -> Composed:
    dice = _Dice(seed)
    device = dice.choice([2, 8, 24, 80, 80]) * GiB
    largest = device * dice.choice([0.02, 0.1, 0.3, 0.5])
    drawn: list[Phase] = []
    count = dice.randint(2, 6)
    while len(drawn) < count:
        name, arguments = dice.phase(dice.scale(largest / 8, largest))
        if drawn or "size" in arguments:
            drawn.append((name, arguments))
    return Composed(device, tuple(drawn))
