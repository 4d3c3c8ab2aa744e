"""Calls into each CUDA library. Run as a program, this prints the peak of each as JSON."""

import json

import cupy
import numpy
import scipy.sparse
from cupyx.scipy import sparse

import cupool


def _matrix(rows, columns, dtype="f"):
    return cupy.asarray(numpy.random.default_rng(0).standard_normal((rows, columns)).astype(dtype))


def _definite(size):
    return _matrix(size, size) * 1e-3 + cupy.eye(size, dtype="f")


def _grid(side):
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side))
    return sparse.csr_matrix(scipy.sparse.kronsum(line, line, "csr"))


# Each makes an input, and then works on it.
CALLS = {
    "matmul": (lambda: _matrix(1024, 1024), lambda x: x @ x.T),
    "sort": (lambda: _matrix(1, 1 << 21)[0], cupy.sort),
    "sort_rows": (lambda: _matrix(1024, 2048), cupy.sort),
    "argsort": (lambda: _matrix(1, 1 << 21)[0], cupy.argsort),
    "argsort_rows": (lambda: _matrix(1024, 2048), cupy.argsort),
    "lexsort": (lambda: _matrix(2, 1 << 20), cupy.lexsort),
    "fft_rows": (lambda: _matrix(1024, 1024, "F"), cupy.fft.fft),
    "fft_long": (lambda: _matrix(1, 1 << 21, "F"), cupy.fft.fft),
    "fft_prime": (lambda: _matrix(1, 1_000_003, "F"), cupy.fft.fft),
    "rfft2": (lambda: _matrix(1500, 1500), cupy.fft.rfft2),
    "fftn": (lambda: _matrix(128, 128 * 128, "F").reshape(128, 128, 128), cupy.fft.fftn),
    "solve": (lambda: _definite(1024), lambda x: cupy.linalg.solve(x, x)),
    "cholesky": (lambda: _definite(1024), cupy.linalg.cholesky),
    "qr": (lambda: _matrix(2048, 512), cupy.linalg.qr),
    "svd": (lambda: _matrix(1024, 512), cupy.linalg.svd),
    "eigh": (lambda: _definite(1024), cupy.linalg.eigh),
    "sparse_vector": (lambda: _grid(500), lambda a: a @ cupy.ones(a.shape[1])),
    "sparse_transpose": (lambda: _grid(500), lambda a: a.tocsc()),
    "sparse_product": (lambda: _grid(300), lambda a: a @ a),
}


def peak(name):
    """The most bytes that the call has live, beyond its input."""
    make, call = CALLS[name]
    pool = cupool.install()
    cupy.fft.config.get_plan_cache().clear()
    argument = make()
    before = pool.used_bytes()
    pool.reset_peak()
    call(argument)
    return pool.stats().peak_live_bytes - before


if __name__ == "__main__":
    print(json.dumps({name: peak(name) for name in CALLS}))
