"""PyLops: seismic deconvolution by CGLS, and interpolation of missing traces by FISTA in the Fourier domain."""

import cupy as cp
import numpy as np
import pylops
from pylops.optimization.cls_basic import CGLS
from pylops.optimization.cls_sparsity import FISTA
from pylops.utils.wavelets import ricker

STEPS = 15  # taken one by one, since the solvers' own loops stop on the zeros that a dry run reads

wavelet = cp.asarray(ricker(np.arange(41) * 0.004, 20)[0], dtype="f")
for dims in [(200, 300, 800), (260, 240, 1000)]:
    model = cp.random.standard_normal(dims, dtype="f")
    blur = pylops.signalprocessing.Convolve1D(dims, wavelet, offset=40, axis=-1, method="fft", dtype="f")
    smooth = pylops.Laplacian(dims, axes=(0, 1), dtype="f")
    data = cp.concatenate([blur @ model.ravel(), cp.zeros(model.size, "f")])
    system = pylops.VStack([blur, 0.1 * smooth])
    solver = CGLS(system)
    reflectivity = solver.setup(data, x0=cp.zeros(model.size, "f"), niter=STEPS)
    for _ in range(STEPS):
        reflectivity = solver.step(reflectivity)

    kept = np.sort(np.random.default_rng(0).permutation(dims[1])[: dims[1] // 2])
    sample = pylops.Restriction(dims, kept, axis=1, dtype="F")
    fourier = pylops.signalprocessing.FFTND(dims, engine="numpy", dtype="F")
    observed = sample @ reflectivity.astype("F")
    solver = FISTA(sample @ fourier.H)
    spectrum = solver.setup(observed, niter=STEPS, eps=0.1, alpha=1.0)
    momentum = spectrum.copy()
    for _ in range(STEPS):
        spectrum, momentum, _ = solver.step(spectrum, momentum)
    print(cp.asnumpy((fourier.H @ spectrum).real.ravel()[:1000]).max())
