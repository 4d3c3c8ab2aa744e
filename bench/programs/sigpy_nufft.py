"""SigPy: gridding and gradient descent on radial MRI, for frames whose number of spokes varies."""

import numpy as np
import sigpy
import sigpy.mri

gpu = sigpy.Device(0)
cp = gpu.xp
shape, coils = (512, 512), 32
maps = sigpy.randn((coils, *shape), dtype=np.complex64, device=gpu)
for spokes in np.random.default_rng(0).integers(200, 900, 12):
    points = sigpy.to_device(sigpy.mri.radial((spokes, 1024, 2), shape).astype(np.float32), gpu)
    weights = sigpy.mri.pipe_menon_dcf(points, shape, device=gpu, max_iter=8)
    samples = sigpy.randn((coils, spokes, 1024), dtype=np.complex64, device=gpu)
    encode = sigpy.mri.linop.Sense(maps, coord=points)
    image = encode.H(samples * weights)
    for _ in range(6):
        image -= 0.5 * encode.H(weights * (encode(image) - samples))
    print(abs(image.get()).max())
