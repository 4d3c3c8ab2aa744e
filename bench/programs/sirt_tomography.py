"""Plain CuPy: tomographic reconstruction by SIRT with ordered subsets, first on a coarse grid and then on finer ones.

The beam is parallel, and each pixel is shared between the two detector columns that are nearest to it.
"""

import cupy as cp
import cupyx
import numpy as np

SLICES, WIDTH, ANGLES, SUBSETS, ITERATIONS, SMOOTHING = 128, 1024, 24, 4, 3, 0.05
angles = np.linspace(0, np.pi, ANGLES, endpoint=False)


def footprint(width, angle):
    """For each pixel, the column to its left and the share that goes to the next column."""
    line = cp.arange(width, dtype="f") - (width - 1) / 2
    place = line[:, None] * float(np.cos(angle)) + line * float(np.sin(angle)) + (width - 1) / 2
    place = cp.clip(place, 0, width - 1.001).ravel()
    left = cp.floor(place)
    return left.astype("i"), (place - left)[:, None]


def project(volume, angles):
    width, _, slices = volume.shape
    pixels, views = volume.reshape(-1, slices), []
    for angle in angles:
        left, share = footprint(width, angle)
        view = cp.zeros((width, slices), "f")
        cupyx.scatter_add(view, left, pixels * (1 - share))
        cupyx.scatter_add(view, left + 1, pixels * share)
        views.append(view)
    return cp.stack(views)


def back_project(views, angles):
    _, width, slices = views.shape
    pixels = cp.zeros((width * width, slices), "f")
    for view, angle in zip(views, angles, strict=True):
        left, share = footprint(width, angle)
        pixels += view[left] * (1 - share) + view[left + 1] * share
    return pixels.reshape(width, width, slices)


def smoothed(volume):
    """One step down the slope of the total variation."""
    slopes = [cp.roll(volume, -1, axis) - volume for axis in range(3)]
    length = cp.sqrt(sum(slope * slope for slope in slopes) + 1)
    return volume + SMOOTHING * sum(s / length - cp.roll(s / length, 1, axis) for axis, s in enumerate(slopes))


def ball():
    x, z = cp.linspace(-1, 1, WIDTH, dtype="f"), cp.linspace(-1, 1, SLICES, dtype="f")
    return (x[:, None, None] ** 2 + x[:, None] ** 2 + z**2 < 0.5).astype("f")


scan = project(ball(), angles)
volume = cp.zeros((WIDTH // 8, WIDTH // 8, SLICES // 8), "f")
for binning in (4, 2, 1):
    width = WIDTH // binning
    measured = scan.reshape(ANGLES, width, binning, -1, binning).mean(axis=(2, 4)) / binning
    volume = volume.repeat(2, 0).repeat(2, 1).repeat(2, 2)
    ray_lengths = cp.maximum(project(cp.ones_like(volume), angles), 1)
    for _ in range(ITERATIONS):
        for first in range(SUBSETS):
            subset = slice(first, None, SUBSETS)
            error = (measured[subset] - project(volume, angles[subset])) / ray_lengths[subset]
            volume = cp.maximum(volume + back_project(error, angles[subset]) / len(error), 0)
        volume = smoothed(volume)
        print(f"width {width}: error {float(cp.abs(error).mean()):.5f}")
