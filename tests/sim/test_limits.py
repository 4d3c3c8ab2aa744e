"""What a dry run needs: reads of uncomputed values are reported, and calls that cannot be served are named."""

import pickle
import traceback

import pytest

from cupool._util.errors import CupoolError
from cupool.sim._control import observe_reads


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x @ x", "matmul.*cuBLAS"),
        ("cupy.matmul(x[None], x[None])", "matmul.*cuBLAS"),
        ("cupy.dot(x, x)", "dot.*cuBLAS"),
        ("cupy.einsum('ij,jk', x, x)", "einsum.*cuBLAS"),
        ("cupy.sort(x)", "sort.*Thrust"),
        ("x.argsort()", "sort.*Thrust"),
        ("cupy.unique(x)", "unique.*Thrust"),
        ("cupy.lexsort(x)", "lexsort.*Thrust"),
        ("cupy.fft.fft(x)", "fft.*cuFFT"),
        ("cupy.fft.rfft2(x)", "rfft2.*cuFFT"),
        ("cupyx.scipy.fft.fftn(x)", "fftn.*cuFFT"),
        ("cupy.linalg.svd(x)", "svd.*cuSOLVER"),
        ("cupy.linalg.eigh(x)", "eigh.*cuSOLVER"),
        ("cupy.linalg.solve(x, x)", "solve.*cuSOLVER"),
        ("cupy.linalg.inv(x)", "inv.*cuSOLVER"),
        ("cupyx.scipy.sparse.eye(8, format='csr') @ x", "cuSPARSE"),
        ("cupy.cuda.cub.device_scan(x, 0)", "CUB"),
        ("cupy.cuda.MemoryAsyncPool().malloc(8)", "MemPool"),
        ("cupy.cuda.malloc_async(8)", "cudaMallocAsync"),
        ("cupy.cuda.texture.CUDAarray(cupy.cuda.texture.ChannelFormatDescriptor(8, 0, 0, 0, 1), 4)", "cudaMalloc3D"),
        ("cupy.RawModule(code='__device__ int v;').get_global('v')", "cuModuleGetGlobal"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is experimental")
def test_a_call_that_needs_a_gpu_is_named(sim, cupy, code, words):
    import cupyx.scipy.fft
    import cupyx.scipy.sparse

    with pytest.raises(sim.NotSimulatedError, match=words) as caught:
        eval(code, {"cupy": cupy, "cupyx": cupyx, "x": cupy.ones((8, 8))})
    assert isinstance(caught.value, CupoolError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "code",
    [
        "random.rand(5, 3)",
        "random.normal(size=(5, 3))",
        "random.randint(0, 7, (5, 3))",
        "random.RandomState(1).gamma(2, size=(5, 3))",
        "random.default_rng(1).random((5, 3))",
        "random.default_rng(1).standard_normal((5, 3))",
        "random.default_rng(1).integers(0, 7, (5, 3))",
    ],
)
def test_random_numbers_are_kernels(sim, cupy, code):
    assert eval(code, {"random": cupy.random}).shape == (5, 3)
    assert sim.calls()["cuLaunchKernel"]


@pytest.fixture
def reads(sim):
    seen = []
    observe_reads(lambda size: seen.append((size, traceback.extract_stack()[-2].name)))
    yield seen
    observe_reads(None)


def test_a_read_is_reported_once_a_kernel_has_run(cupy, reads):
    x = cupy.asarray([1.0, 2.0])
    assert x.tolist() == [1, 2]
    total = x.sum()
    total.copy()
    assert reads == []
    float(total)
    assert reads == [(8, "test_a_read_is_reported_once_a_kernel_has_run")]


def test_without_data_every_read_is_reported_and_gives_zeros(sim, cupy, reads):
    sim.configure(data=False)
    assert cupy.asarray([1.0, 2.0]).tolist() == [0, 0]
    assert [size for size, _ in reads] == [16]
