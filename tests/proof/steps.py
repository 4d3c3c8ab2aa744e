"""Seeded random programs, as lists of steps. CUPOOL_TEST_EXAMPLES and CUPOOL_TEST_SEED make the long setting.

A program depends on its seed alone, and not on the tests that ran before it. A step picks among whatever is legal when
its turn comes, so any part of a program is a program too, and a failure shrinks by leaving steps out.
"""

import os
import random
from dataclasses import dataclass

SEED = int(os.environ.get("CUPOOL_TEST_SEED", "0"))
EXAMPLES = int(os.environ.get("CUPOOL_TEST_EXAMPLES", "0"))

PICKS = range(24)
EITHER, OFTEN, SELDOM = (False, True), (True, True, False), (False, False, True)


def pick(number, choices):
    """Small numbers pick the latest choices."""
    return choices[-1 - number % len(choices)] if choices else None


def several(choices, least, most):
    return lambda generator: [draw(generator, choices) for _ in range(generator.randint(least, most))]


def each_of(*parts):
    return lambda generator: tuple(draw(generator, part) for part in parts)


def maybe(choices):
    return lambda generator: draw(generator, choices) if generator.random() < 0.5 else None


def draw(generator, choices):
    return choices(generator) if callable(choices) else generator.choice(choices)


def step(weight=1, **arguments):
    """Marks a method as a step. Each argument is drawn from a sequence, or by a function of the generator."""

    def mark(method):
        method.weight, method.arguments = weight, arguments
        return method

    return mark


@dataclass
class Script:
    seed: str
    setup: dict
    steps: list  # of (name, arguments)

    def __str__(self):
        return "\n".join([f"seed {self.seed}: {self.setup}", *(f"{name}(**{given})" for name, given in self.steps)])


def scripts(name, machine, setup, count, length):
    """`count` programs of the steps of that class, or as many as the long setting asks for."""
    methods = [method for method in vars(machine).values() if hasattr(method, "weight")]
    for number in range(EXAMPLES or count):
        seed = f"{name} {SEED} {number}"
        generator = random.Random(seed)
        # Each program leaves some steps out, so that the rest come close together.
        weights = [method.weight * generator.choice([1, 1, 3, 0.01]) for method in methods]
        steps = [
            (method.__name__, {key: draw(generator, choices) for key, choices in method.arguments.items()})
            for method in generator.choices(methods, weights, k=length)
        ]
        yield Script(seed, {key: draw(generator, choices) for key, choices in setup.items()}, steps)


def shrink(script, fails):
    """Leaves out runs of steps, from long ones to single ones, for as long as the program still fails."""
    width = len(script.steps)
    while width := width // 2:
        for start in reversed(range(0, len(script.steps), width)):
            shorter = Script(script.seed, script.setup, script.steps[:start] + script.steps[start + width :])
            if fails(shorter):
                script = shorter
    return script


def check(script, find_fault):
    """`find_fault(script)` says what went wrong, or gives None."""
    if find_fault(script):
        script = shrink(script, find_fault)
        raise AssertionError(f"{find_fault(script)}\n{script}")
