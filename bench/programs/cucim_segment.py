"""cuCIM: stain separation, thresholding and measurement of the nuclei in slide regions of varying size."""

import sys

import cupy as cp
import numpy as np
from cucim.skimage import color, filters, measure, morphology

side = int(sys.argv[1]) if sys.argv[1:] else 3000
random = np.random.default_rng(0)
for height, width in random.integers(side, 3 * side, (10, 2)):
    slide = cp.asarray(random.integers(0, 256, (height, width, 3), "uint8"))
    stain = filters.gaussian(color.rgb2hed(slide)[..., 0], sigma=2)
    nuclei = stain > filters.threshold_otsu(stain)
    nuclei = morphology.opening(nuclei, morphology.disk(3))
    labels = measure.label(morphology.remove_small_holes(nuclei))
    print(int(labels.max()), float(filters.sobel(stain).mean()))
