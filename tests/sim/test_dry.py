"""What a dry run adds to the simulator. That lasts for a process, so each test has one of its own."""

import json
import textwrap

from support import run_python

MiB = 1 << 20
START = """
import cupool, cupy, numpy, pytest
from cupool import sim
from cupool.sim import _dry

reads = []
sim.enable(data=False, streams="eager")
_dry.attach(reads.append)
pool = cupool.install()
"""


def dry(code):
    return run_python(START + textwrap.dedent(code) + "\nassert sim.violations() == []").stdout


def test_dense_results_have_numpys_shapes_and_types_and_nothing_is_read():
    dry("""
        def parts(result):
            return [(part.shape, part.dtype) for part in (result if isinstance(result, tuple) else [result])]

        def compare(call, *shapes):
            for dtype in "dD":
                for shape in shapes:
                    x = numpy.random.default_rng(0).random(shape).astype(dtype)
                    x += 99 * numpy.eye(*shape[-2:])
                    assert parts(eval(call, {"xp": cupy, "x": cupy.asarray(x)})) == parts(
                        eval(call, {"xp": numpy, "x": x})
                    ), (call, shape, dtype)

        square, oblong = [(6, 6), (3, 6, 6)], [(7, 4), (4, 7), (3, 7, 4), (3, 4, 7), (2, 40, 35), (2, 35, 40)]
        for name in ("inv", "det", "slogdet", "cholesky", "eigh", "eigvalsh"):
            compare(f"xp.linalg.{name}(x)", *square)
        for call in ("xp.linalg.solve(x, x)", "x @ x", "xp.einsum('...ij,...jk', x, x)"):
            compare(call, *square)
        for options in ("", "full_matrices=False", "compute_uv=False"):
            compare(f"xp.linalg.svd(x, {options})", *oblong)
        for mode in ("reduced", "complete", "r", "raw"):
            compare(f"xp.linalg.qr(x, {mode!r})", *oblong)
        for name in ("fft", "ifft2", "fftn", "irfft", "irfftn", "hfft"):
            compare(f"xp.fft.{name}(x)", (3, 7, 4), (4, 7))
        for call in ("xp.fft.rfft(x.real, axis=0)", "xp.fft.rfftn(x.real)", "xp.sort(x, 0)", "x.argsort()"):
            compare(call, (3, 7, 4), (4, 7))
        compare("xp.lexsort(x.real)", (4, 7))
        from cupyx.scipy import fft, fftpack
        x = cupy.ones((3, 7, 4), "F")
        for axes in [(1, 2), (2,)]:
            with fftpack.get_fft_plan(x, axes=axes):
                assert fft.fftn(x, axes=axes).shape == x.shape
        assert reads == []

        from cupyx.scipy import linalg
        assert linalg.lu_solve(linalg.lu_factor(cupy.ones((6, 6))), cupy.ones(6)).shape == (6,) and reads
    """)


def test_the_libraries_take_their_scratch_from_the_pool():
    names = ["matmul", "sort", "argsort", "sort_rows", "fft_rows", "fft_prime", "solve"]
    code = (
        f"import json; from gpu.library_calls import peak; print(json.dumps({{name: peak(name) for name in {names}}}))"
    )
    peaks = json.loads(dry(code))
    assert peaks["matmul"] == 4 * MiB
    # The result, then what CuPy allocates on the way, then the scratch.
    assert peaks["sort"] == (8 + 8.5) * MiB
    assert peaks["argsort"] == (16 + 8 + 24.5) * MiB
    assert peaks["sort_rows"] == (8 + 16 + 32.5) * MiB
    assert peaks["fft_rows"] == (8 + 8) * MiB
    assert peaks["fft_prime"] // MiB == 7 + 32
    assert peaks["solve"] // MiB == 4 + 4 + 4


def test_sparse_matrices_have_as_many_entries_as_scipys():
    dry("""
        import warnings
        import scipy.sparse
        from cupyx.scipy import sparse

        warnings.simplefilter("ignore")
        SETUP = '''
        n = 30
        T = sp.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(n, n))
        I = sp.identity(n)
        A = (sp.kron(I, T, "csr") + sp.kron(T, I, "csr")).tocsr()
        U = sp.csr_matrix(scipy.sparse.random(n * n, n * n, 0.01, random_state=0))
        wide = scipy.sparse.csr_array(scipy.sparse.random(n * n, n * n, 0.01, random_state=1))
        wide.indices, wide.indptr = wide.indices.astype("int64"), wide.indptr.astype("int64")
        W = sp.csr_array(wide)
        def changed(matrix, change):
            matrix = matrix.copy()
            change(matrix)
            return matrix
        '''
        ours, theirs = dict(globals(), sp=sparse, xp=cupy), dict(globals(), sp=scipy.sparse, xp=numpy)
        exec(SETUP, ours), exec(SETUP, theirs)
        assert ours["A"].nnz == 5 * 30**2 - 4 * 30
        exact = '''
        T; I; T.tocsr(); T.tocoo(); T.T; -T; T + I; T @ T; sp.eye(7, 9, 3); sp.eye(7, 9, -2, format="csc")
        sp.kronsum(T, T); sp.kron(sp.kron(T, I, "coo"), T, "csc"); sp.spdiags(numpy.eye(3, 9), [0, 1, -1], 9, 9, "csr")
        sp.diags([xp.asarray([1.0, 0, 0, 2]), xp.asarray([3.0] * 5)], [1, 0], format="csr")
        sp.diags([1.0, 0, 2]).tocsr()
        A.tocsc(); A.tocoo().tocsr(); A.T + A; A - 2 * sp.eye(n * n); (A / 3).astype("f") + abs(A.copy())
        A @ A; A.T @ A @ A; A**3; A.tocsc() @ U; U + U.T; U @ U; U.multiply(A); A.multiply(xp.ones(n * n)) + A
        sp.tril(A); sp.triu(U, 2, "csr") + A; A[10:200]; A[:, 5:50:2]; A[-1]; U[[3, 3, 8]]
        U[xp.asarray([1, 2])][:, :99]
        W.tocoo(); W.tocsc(); W + W.T; W[[4, 5]]; sp.tril(W); W.tocoo().tocsr()
        A.getrow(3); U.tocsc().getcol(3); A.tocoo().reshape(450, 1800).tocsr()[:9]
        sp.vstack([A, U]).T.tocsr() @ sp.vstack([U, A]); sp.hstack([A, U], "csr")[:5]
        sp.bmat([[A, None], [U, A]]).tocsr()[800:]
        sp.block_diag([A, T]).tocsr()[890:]; sp.csr_array(A) @ sp.csr_array(U)
        sp.diags_array([1.0, 2], offsets=[0, 3], shape=(9, 9))
        changed(U, lambda m: m.setdiag(1.0)) + A; changed(A, lambda m: m.__setitem__((0, -1), 5.0))
        changed(A, lambda m: m.prune())
        sp.csr_matrix((4, 5)); sp.csr_matrix(xp.asarray(numpy.tri(6))); sp.coo_matrix(xp.asarray(numpy.tri(6)))
        sp.csr_matrix((xp.ones(3), (xp.asarray([0, 0, 1]), xp.asarray([2, 2, 1]))), shape=(3, 3))
        sp.coo_matrix((xp.ones(3), (xp.asarray([0, 0, 1]), xp.asarray([2, 2, 1]))), shape=(3, 3)).tocsr()
        sp.csr_matrix((xp.ones(8), xp.arange(8), xp.arange(9)), shape=(8, 8)); sp.random(50, 40, 0.1, "csr")
        '''
        wrong = {}
        for code in filter(None, map(str.strip, exact.replace("\\n", ";").split(";"))):
            reads.clear()
            found, expected = eval(code, ours), eval(code, theirs)
            if (found.shape, found.nnz, reads) != (expected.shape, expected.nnz, []):
                wrong[code] = found.nnz, expected.nnz, list(reads)
        assert not wrong, wrong

        ours["R"], theirs["R"] = (sp.random(900, 900, 0.01, "csr") for sp in (sparse, scipy.sparse))
        bounded = '''
        R + A; sp.tril(R); R.multiply(A); changed(A, lambda m: m.eliminate_zeros())
        sp.diags([xp.arange(5.0)], [1], format="csr")
        sp.coo_matrix((xp.ones(8), (xp.arange(8) // 2, xp.arange(8) // 2)), (4, 4)).tocsr()
        '''
        for code in filter(None, map(str.strip, bounded.replace("\\n", ";").split(";"))):
            reads.clear()
            assert eval(code, ours).nnz >= eval(code, theirs).nnz > 0 and set(reads) == {"upper_bound"}, (code, reads)
        unknown = "R @ R; W @ W; R[:9]; A[xp.arange(5)]; sp.csr_matrix(xp.ones((9, 9))); A > 0; A.maximum(R)"
        for code in unknown.split("; "):
            reads.clear()
            eval(code, ours)
            assert "unknown_size" in reads, code

        reads.clear()
        A = ours["A"]
        assert (A @ cupy.ones((900, 5))).shape == (900, 5) and A.toarray().shape == (900, 900)
        assert (A[3, 4].shape, A.diagonal().shape, A.sum(axis=0).size, reads) == ((), (900,), 900, [])
        with pytest.raises(ValueError, match="number of diagonals"):
            sparse.diags([1.0, 2.0], [0, 1, 2], shape=(5, 5))
        assert cupy.cuda.get_allocator() == pool.malloc
    """)


def test_a_read_that_gives_an_arrays_size_is_told_from_other_reads():
    dry("""
        from cupy import cublas

        x = cupy.ones((2000, 3))
        sizes = "x[x > 0]", "x[x[:, 0] > 0]", "x.nonzero()", "cupy.unique(x)", "cupy.where(x > 0)"
        values = "float(x.sum())", "float(x.cumsum()[-1])", "x[x > 0] = 1", "cublas.nrm2(x[0], out=numpy.ones(()))"
        for doubt, lines in (("unknown_size", sizes), ("read", values), (None, ["cublas.nrm2(x[0])"])):
            for line in lines:
                reads.clear()
                exec(line)
                assert reads == [doubt] * bool(doubt), line
    """)


def test_small_uploads_read_back_until_something_may_have_written_them():
    dry("""
        host = numpy.arange(1.0, 257)

        def is_intact(array, expected=host):
            reads.clear()
            same = numpy.array_equal(array.get(), expected)
            assert same != bool(reads), "a wrong value must be reported, and a right one must not"
            return same

        def after(change, expected=host):
            array = cupy.asarray(expected)
            change(array)
            return is_intact(array, expected)

        def other_work(_):
            x = cupy.random.random((64, 64)) + cupy.asarray(host[:64])
            cupy.linalg.inv(cupy.sort(cupy.fft.fft(x @ x).real))

        kernel = cupy.RawKernel("", "work")
        assert after(lambda x: None) and after(other_work)
        assert is_intact(cupy.asarray(host)[5:9], host[5:9])
        assert not after(lambda x: x.__iadd__(1))
        assert not after(lambda x: x[200:].fill(3))
        assert not after(lambda x: x.data.memset(0, 8))
        assert not after(lambda x: x.sort())
        assert not after(lambda x: cupy.dot(cupy.ones((16, 16)), cupy.ones((16, 16)), out=x.reshape(16, 16)))
        assert not after(lambda x: kernel((1,), (1,), (x.data.ptr,)))
        assert not after(lambda x: kernel((1,), (1,), (cupy.asarray([x.data.ptr], "uint64"),)))
        assert not after(lambda x: None, numpy.ones(1 << 18))

        # A kernel that is given the start of an array may write a part that was uploaded further on.
        whole = cupy.empty(1024)
        whole[512:768].set(host)
        assert is_intact(whole[512:768])
        whole += 1
        assert not is_intact(whole[512:768])

        with cupy.cuda.Stream() as stream:
            x = cupy.empty(256)
            stream.begin_capture()
            x += 1
            graph = stream.end_capture()
            x.set(host)
            assert is_intact(x)
            graph.launch()
            assert not is_intact(x)
    """)
