"""What a dry run adds to the simulator. That lasts for a process, so each test has one of its own."""

import json
import textwrap

from support import run_python

MiB = 1 << 20
START = """
import cupool, cupy, numpy, pytest
from cupool import sim
from cupool.sim import _control, _dry

reads = []
sim.enable(data=False, streams="eager")
_control.observe_reads(reads.append)
_dry.attach(lambda: reads.append("library"))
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


def test_sparse_matrices_keep_their_entries_and_sizes_that_are_computed_count_as_reads():
    dry("""
        import scipy.sparse
        from cupyx.scipy import sparse

        host = scipy.sparse.diags([1.0, 2.0, 3.0], [-1, 0, 1], (100, 100), "csr")
        a = sparse.csr_matrix(host)
        assert (a @ cupy.ones(100)).shape == (100,) and reads
        assert a.nnz == a.tocsc().nnz == sparse.coo_matrix(host.tocoo()).tocsr().nnz == host.nnz
        assert (a @ cupy.ones((100, 5))).shape == (100, 5) and a.toarray().shape == (100, 100)
        for call, entries in [(lambda: a + a, 2 * host.nnz), (lambda: a @ a, host.nnz**2 // 100)]:
            reads.clear()
            assert call().nnz == entries and "library" in reads

        from cupy import cublas
        reads.clear()
        cublas.nrm2(cupy.ones(5))
        assert not reads
        assert cublas.nrm2(cupy.ones(5), out=numpy.ones(())) == 0 and reads == ["library"]
        assert cupy.cuda.get_allocator() == pool.malloc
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
