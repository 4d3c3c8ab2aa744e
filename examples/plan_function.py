"""Plan the temporaries of an unmodified CuPy function. With no GPU, pass --simulate."""

import sys

import cupool.sim
from cupool.plan import planned

if "--simulate" in sys.argv:
    cupool.sim.enable()

import cupy


@planned
def diffuse(field):
    """One step of the heat equation on a periodic grid."""
    vertical = cupy.roll(field, 1, 0) + cupy.roll(field, -1, 0)
    horizontal = cupy.roll(field, 1, 1) + cupy.roll(field, -1, 1)
    return field + 0.1 * (vertical + horizontal - 4 * field)


field = cupy.zeros((1024, 1024), cupy.float32)
field[512, 512] = 1
for _ in range(20):
    field = diffuse(field)

print(*diffuse.plans())
print(diffuse.stats())
