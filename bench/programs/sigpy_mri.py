"""SigPy: coil maps by ESPIRiT, then SENSE and total-variation reconstructions of undersampled 3D MRI."""

import numpy as np
import sigpy
import sigpy.mri

gpu = sigpy.Device(0)
cp = gpu.xp
for coils, shape in [(8, (96, 192, 192)), (12, (64, 224, 224))]:
    mask = cp.asarray(np.random.default_rng(0).random(shape[1:]) < 0.3)
    kspace = sigpy.randn((coils, *shape), dtype=np.complex64, device=gpu) * mask
    maps = sigpy.mri.app.EspiritCalib(kspace, calib_width=16, kernel_width=4, max_iter=10, device=gpu).run()
    sense = sigpy.mri.app.SenseRecon(kspace, maps, lamda=0.01, max_iter=15, device=gpu).run()
    sharp = sigpy.mri.app.TotalVariationRecon(kspace, maps, 0.005, max_iter=20, max_power_iter=10, device=gpu).run()
    print(sigpy.to_device(cp.abs(sharp - sense)).max())
