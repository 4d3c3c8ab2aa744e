"""cupyx.scipy.sparse: Poisson problems on growing grids, by conjugate gradients, GMRES and Lanczos."""

import cupy as cp
import scipy.sparse
from cupyx.scipy import sparse
from cupyx.scipy.sparse import linalg

for side in (500, 1000, 1500):
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side))
    matrix = sparse.csr_matrix(scipy.sparse.kronsum(line, line, "csr"))
    load = cp.random.random(side * side)
    first = linalg.cg(matrix, load, maxiter=50)[0]
    second = linalg.gmres(matrix.T.tocsr(), load, restart=20, maxiter=40)[0]
    largest = linalg.eigsh(matrix, k=4, maxiter=60, return_eigenvectors=False)
    print(float(cp.abs(first - second).max()), largest.get(), (matrix @ matrix).nnz)
