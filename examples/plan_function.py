"""Plan the temporaries of an unmodified CuPy function. With no GPU, pass --simulate."""

import sys

import numpy

import cupool.sim
from cupool.plan import planned

if "--simulate" in sys.argv:
    cupool.sim.enable(kernels=True)

import cupy


def step(field):
    """One step of the heat equation on a periodic grid."""
    xp = cupy.get_array_module(field)
    vertical = xp.roll(field, 1, 0) + xp.roll(field, -1, 0)
    horizontal = xp.roll(field, 1, 1) + xp.roll(field, -1, 1)
    return field + 0.1 * (vertical + horizontal - 4 * field)


diffuse = planned(step)

expected = numpy.random.default_rng(0).random((512, 512), numpy.float32)
field = cupy.asarray(expected)
for _ in range(20):
    field = diffuse(field)
    expected = step(expected)

numpy.testing.assert_allclose(field.get(), expected, rtol=1e-5)
print("The result equals NumPy's.")
print(*diffuse.plans())
print(diffuse.stats())
