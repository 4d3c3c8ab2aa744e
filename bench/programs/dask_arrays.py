"""dask.array on CuPy chunks, in four threads: standardising, a covariance, a randomised SVD and a halo filter."""

import cupy as cp
import dask
import dask.array as da
from cupyx.scipy import ndimage

with dask.config.set({"array.backend": "cupy", "scheduler": "threads", "num_workers": 4}):
    x = da.random.RandomState(0).normal(size=(410_000, 2000), chunks=(25_000, 2000)).astype("f")
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    covariance = (x.T @ x).compute()
    values = da.linalg.svd_compressed(x, k=20, seed=0)[1].compute()
    smooth = x.map_overlap(ndimage.gaussian_filter, sigma=3, depth=12, boundary="reflect", meta=cp.empty((0, 0), "f"))
    print(float(covariance.trace()), values.get()[0], float(smooth.max().compute()))
