"""Whole programs, as a scientist would write them. Each runs on NumPy and SciPy, or on CuPy, and returns host arrays.

Each is a generator that yields between its stages, where a test may act on the pool.
"""

import contextlib

import cupy
import cupyx.scipy.ndimage
import numpy as np
import scipy.ndimage


def k_means(xp):
    """Lloyd's algorithm, on batches that grow."""
    random = np.random.default_rng(0)
    means = 3 * random.standard_normal((3, 48))
    points = xp.asarray(means[random.integers(3, size=24_000)] + random.standard_normal((24_000, 48)))
    centres = points[:3].copy()
    for count in (9_000, 16_000, 24_000):
        batch = points[:count] - points[0]
        shifted = centres - points[0]
        yield
        distances = (batch * batch) @ xp.ones((48, 1)) - 2 * batch @ shifted.T + (shifted * shifted).sum(axis=1)
        members = (distances.argmin(axis=1) == xp.arange(3)[:, None]).astype("f8")
        centres = members @ points[:count] / xp.maximum(members.sum(axis=1), 1)[:, None]
        del batch
    return [cupy.asnumpy(centres), cupy.asnumpy(members)]


def conjugate_gradients(xp):
    """A screened Poisson equation, whose solution on a coarse grid starts the search on a fine one."""

    def operator(u):
        padded = xp.zeros((len(u) + 2, len(u) + 2))
        padded[1:-1, 1:-1] = u
        return 24 * u - (padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2])

    source = np.random.default_rng(1).standard_normal((900, 900))
    solution = xp.zeros((225, 225))
    for stride in (2, 1):
        solution = solution.repeat(2, axis=0).repeat(2, axis=1)
        residual = xp.asarray(source[::stride, ::stride]) - operator(solution)
        direction, norm = residual.copy(), xp.vdot(residual, residual)
        for _ in range(3):
            yield
            image = operator(direction)
            step = norm / xp.vdot(direction, image)
            solution += step * direction
            residual -= step * image
            norm, previous = xp.vdot(residual, residual), norm
            direction = residual + norm / previous * direction
            del image
    assert float(norm) < 1e-4 * (source**2).sum()
    return [cupy.asnumpy(solution)]


def deconvolution(xp):
    """Richardson and Lucy's, by FFTs on a padded grid."""
    shape, padded = (640, 700), (768, 768)
    taps = np.exp(-(np.arange(-4, 5) ** 2) / 4)
    blur = xp.fft.rfft2(xp.asarray(np.outer(taps, taps) / taps.sum() ** 2), padded)

    def convolve(image, spectrum):
        return xp.fft.irfft2(xp.fft.rfft2(image, padded) * spectrum, padded)[4 : 4 + shape[0], 4 : 4 + shape[1]]

    seen = convolve(xp.asarray(1 + np.random.default_rng(2).random(shape) ** 20), blur).copy()
    estimate = seen.copy()
    for _ in range(2):
        yield
        estimate = estimate * convolve(seen / convolve(estimate, blur), blur)
    return [cupy.asnumpy(estimate)]


def image_pipeline(xp):
    """Frames of several sizes are smoothed, thresholded and labelled on three streams, and collected at the end."""
    ndimage = scipy.ndimage if xp is np else cupyx.scipy.ndimage
    streams = [contextlib.nullcontext() if xp is np else cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    random, results = np.random.default_rng(3), []
    for index, rows in enumerate((300, 520, 350, 700, 410)):
        stream = streams[index % 3]
        with stream:
            frame = xp.asarray(random.random((rows, 1000)))
            smooth = ndimage.uniform_filter(frame, 3)
            edges = xp.hypot(smooth[1:, 1:] - smooth[:-1, 1:], smooth[1:, 1:] - smooth[1:, :-1])
            brightest = xp.sort(edges.ravel())[-2000:].copy()
            results.append((stream, brightest, edges > brightest[0]))
            del frame, smooth, edges
        yield
    collected = []
    for stream, brightest, mask in results:
        with stream:
            labels, count = ndimage.label(mask)
            collected += [cupy.asnumpy(brightest), cupy.asnumpy(labels > 0), np.array(int(count))]
    return collected


PROGRAMS = {program.__name__: program for program in (k_means, conjugate_gradients, deconvolution, image_pipeline)}
