"""HTTomolibGPU: a synchrotron's corrections, phase retrieval and reconstruction, on blocks of a scan."""

import cupy as cp
import httomolibgpu as tomo
import numpy as np

angles, width = 1801, 2560
flats = cp.full((20, 512, width), 40000, "uint16")
darks = cp.full((20, 512, width), 100, "uint16")
for projections in (180, 180, 180, 101):
    block = cp.asarray(np.zeros((projections, 512, width), "uint16"))
    block = tomo.remove_outlier(block)
    block = tomo.dark_flat_field_correction(block, flats, darks)
    block = tomo.paganin_filter(block)
    block.get()
del flats, darks

for slices in (24, 24, 24, 11):
    block = cp.asarray(np.zeros((angles, slices, width), "float32"))
    block = tomo.remove_stripe_based_sorting(block)
    block = tomo.remove_stripe_ti(block)
    block = tomo.minus_log(block)
    block = tomo.LPRec3d_tomobar(block, np.linspace(0, np.pi, angles), center=width / 2)
    tomo.rescale_to_int(block, glob_stats=(0.0, 1.0, 0.5, block.size)).get()
