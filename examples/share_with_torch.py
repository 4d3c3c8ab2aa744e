"""CuPy and PyTorch take turns with the same memory. This needs a GPU."""

import cupy
import torch

import cupool

pool = cupool.install(libraries=["cupy", "torch"])  # before anything uses torch.cuda

array = cupy.ones(2**30, dtype="uint8")
del array
tensor = torch.ones(2**30, dtype=torch.uint8, device="cuda")

print(f"An array and then a tensor, of 1 GiB each, held {pool.stats().peak_held_bytes / 2**30:.1f} GiB")
