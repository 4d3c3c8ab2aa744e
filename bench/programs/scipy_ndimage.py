"""cupyx.scipy.ndimage, fft and linalg: volumes of varying size are aligned, filtered and reduced to their modes."""

import cupy as cp
import numpy as np
from cupyx.scipy import fft, ndimage

for shape in (32 * np.random.default_rng(0).integers(8, 17, (12, 3))).tolist():
    volume = cp.asarray(np.zeros(shape, "uint16")).astype("f")
    volume = ndimage.rotate(volume, 7, axes=(1, 2), reshape=False, order=3)
    volume = ndimage.zoom(ndimage.median_filter(volume, 3), 1.25, order=1)
    spectrum = ndimage.fourier_gaussian(fft.rfftn(volume), 2, n=volume.shape[-1])
    volume -= fft.irfftn(spectrum, volume.shape)
    del spectrum
    low, high = cp.percentile(volume, [1, 99])
    rows = cp.clip(volume, low, high).reshape(len(volume), -1)
    strengths, modes = cp.linalg.eigh(rows @ rows.T)
    print((modes[:, -4:].T @ rows).get().max())
