"""cuCIM: denoising, deconvolution and pyramids of microscope stacks, which take turns on two streams."""

import cupy as cp
import cupyx
import numpy as np
from cucim.skimage import feature, restoration, transform

spread = cp.full((9, 9, 9), 1 / 729, "f")
cp.cuda.Device().synchronize()
streams = [cp.cuda.Stream(non_blocking=True) for _ in range(2)]
for number, depth in enumerate(np.random.default_rng(0).integers(40, 120, 10)):
    with streams[number % 2] as stream:
        stream.synchronize()
        stack = cp.asarray(np.zeros((depth, 1024, 1024), "uint16")).astype("f") / 65535
        stack = restoration.denoise_tv_chambolle(stack, weight=0.1, eps=0, max_num_iter=6)
        stack = restoration.richardson_lucy(stack, spread, num_iter=6)
        edges = feature.structure_tensor(stack.max(axis=0), sigma=2, order="rc")
        preview = transform.pyramid_reduce(stack, downscale=4, preserve_range=True)
        preview.get(out=cupyx.empty_like_pinned(preview), blocking=False)
cp.cuda.Device().synchronize()
