"""A two-layer network of tiled matrix products that allocates nothing as it runs.

Usage: python examples/plan_matmul.py [--gpu | --simulate]

It runs on NumPy, or on CuPy with --gpu. --simulate is CuPy on a simulated GPU.
"""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

import cupool
import cupool.sim
from cupool.plan import Scratch, Slot, Workspace

FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class TiledMatmul:
    """out = inputs @ weights, for any number of rows. It holds no arrays, only the shape of the weights."""

    depth: int
    columns: int
    tile: int = 32

    @property
    def panels(self) -> int:
        return -(-self.columns // self.tile)

    @property
    def slots(self) -> list[Slot]:
        weights = self.depth * self.panels * self.tile * FLOAT.itemsize
        return [
            Slot("packed", weights, kind="persistent"),
            Slot("padded", weights, kind="prepare"),
            Slot("rows", self.tile * self.depth * FLOAT.itemsize),
            Slot("product", self.tile * self.tile * FLOAT.itemsize),
        ]

    def prepare(self, scratch: Scratch, weights: Any) -> None:
        """Cut the weights into contiguous panels, each one tile wide."""
        padded = scratch.array("padded", (self.depth, self.panels * self.tile), FLOAT)
        padded[:, : self.columns] = weights
        padded[:, self.columns :] = 0
        self._packed(scratch)[...] = padded.reshape(self.depth, self.panels, self.tile).transpose(1, 0, 2)

    def run(self, scratch: Scratch, inputs: Any, out: Any) -> None:
        packed = self._packed(scratch)
        for top in range(0, len(inputs), self.tile):
            height = min(self.tile, len(inputs) - top)
            rows = scratch.array("rows", (height, self.depth), FLOAT)
            product = scratch.array("product", (height, self.tile), FLOAT)
            rows[...] = inputs[top : top + height]
            for panel, left in zip(packed, range(0, self.columns, self.tile), strict=True):
                if isinstance(rows, np.ndarray):
                    np.matmul(rows, panel, out=product)
                else:
                    _gpu_product()(rows, panel, self.depth, self.tile, product)
                out[top : top + height, left : left + self.tile] = product[:, : self.columns - left]

    def _packed(self, scratch: Scratch) -> Any:
        return scratch.array("packed", (self.panels, self.depth, self.tile), FLOAT)


@functools.cache
def _gpu_product() -> Any:
    import cupy

    return cupy.ElementwiseKernel(
        "raw float32 rows, raw float32 panel, int32 depth, int32 width",
        "float32 product",
        """
        float sum = 0;
        for (int k = 0; k < depth; k++) sum += rows[i / width * depth + k] * panel[k * width + i % width];
        product = sum;
        """,
        "tile_product",
    )


def main(gpu: bool = False) -> float:
    """Returns the largest difference from NumPy's own product."""
    xp: Any = np
    if gpu:
        import cupy as xp

    random = np.random.default_rng(0)
    weights = [random.standard_normal(shape, FLOAT) for shape in [(70, 100), (100, 10)]]
    first, second = (TiledMatmul(*matrix.shape) for matrix in weights)
    workspace = Workspace(first, second, source=None if gpu else cupool.host_pool())
    workspace.prepare(first, xp.asarray(weights[0]))
    workspace.prepare(second, xp.asarray(weights[1]))

    error = 0.0
    for batch in (50, 7):
        inputs = random.standard_normal((batch, 70), FLOAT)
        hidden, outputs = xp.empty((batch, 100), FLOAT), xp.empty((batch, 10), FLOAT)
        workspace.run(first, xp.asarray(inputs), hidden)
        workspace.run(second, hidden, outputs)
        expected = inputs @ weights[0] @ weights[1]
        error = max(error, float(np.abs((outputs.get() if gpu else outputs) - expected).max()))
    print(f"The layers share {workspace.plan.size:,} bytes of temporaries. Largest error: {error:.1e}")
    return error


if __name__ == "__main__":
    if "--simulate" in sys.argv:
        cupool.sim.enable(kernels=True)
    main(gpu="--gpu" in sys.argv or "--simulate" in sys.argv)
