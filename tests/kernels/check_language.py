"""CUDA C++ means on the host what it means on a GPU, or is refused."""

import cupy
import cupyx.scipy.special
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

from cupool.sim import NotSimulatedError

pytestmark = pytest.mark.usefixtures("sim")
LANES = np.arange(32)


def launch(body, shape, grid=(1,), block=None, shared=0, before="", options=()):
    """What a kernel leaves in `out`. In it, `t` is the thread's x."""
    source = f'{before}\nextern "C" __global__ void probe(long long *out) {{ int t = threadIdx.x; {body} }}'
    out = cupy.zeros(shape, "i8")
    cupy.RawKernel(source, "probe", options)(grid, block or (out.shape[-1],), (out,), shared_mem=shared)
    return out.get()


def test_every_thread_of_a_three_dimensional_grid_runs_once():
    body = """
        int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        out[((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + t] += 1;
    """
    assert (launch(body, (24, 105), grid=(2, 3, 4), block=(7, 5, 3)) == 1).all()


def test_barriers_order_shared_memory_and_threads_may_leave_before_them():
    body = """
        extern __shared__ int first[];
        static __shared__ int second[1000];
        if (t >= 1000) return;
        first[t] = t + blockIdx.x;
        __syncthreads();
        second[t] = first[999 - t];
        __syncthreads();
        out[blockIdx.x * 1000 + t] = second[(t + 1) % 1000];
    """
    expected = np.roll(np.arange(1000)[::-1], -1) + np.arange(3)[:, None]
    assert_array_equal(launch(body, (3, 1000), grid=(3,), block=(1024,), shared=4000), expected)


def test_lanes_exchange_values_and_votes():
    body = """
        out[t] = __shfl_sync(~0u, t, 3, 8);
        out[64 + t] = __shfl_up_sync(~0u, t, 2);
        out[128 + t] = __shfl_down_sync(~0u, t, 2, 16);
        out[192 + t] = __shfl_xor_sync(~0u, t, 5);
        out[256 + t] = __ballot_sync(~0u, t % 32 < 3 || t == 63);
    """
    t = np.arange(64)
    ballots = np.where(t < 32, 7, 2**31 + 7)
    expected = [t // 8 * 8 + 3, np.where(t % 32 < 2, t, t - 2), np.where(t % 16 > 13, t, t + 2), t ^ 5, ballots]
    assert_array_equal(launch(body, (5, 64)), expected)


def test_a_warp_waits_for_lanes_that_took_a_longer_branch():
    body = """
        int value = t;
        if (t >= 16) for (int step = 1; step < 16; step *= 2) value += __shfl_xor_sync(0xFFFF0000, value, step);
        out[t] = __shfl_xor_sync(~0u, value, 16);
    """
    assert_array_equal(launch(body, 32), [LANES[16:].sum()] * 16 + list(LANES[:16]))


def test_options_headers_and_a_kernels_own_integer_types(tmp_path):
    (tmp_path / "mine.h").write_text("#define B 20\n")
    before, options = '#include "mine.h"\ntypedef long long int64_t;', ("-D A=1", "--define-macro=C=300", "--fmad=true")
    assert launch("*out = int64_t(A + B + C);", 1, before=before, options=(*options, f"-I{tmp_path}")) == [321]
    (tmp_path / "mine.h").write_text("#define B 40\n")
    cupy.clear_memo()
    assert launch("*out = int64_t(A + B + C);", 1, before=before, options=(*options, f"-I{tmp_path}")) == [341]


def test_intrinsics_that_cupys_own_kernels_use():
    body = "__builtin_assume(t == 0); out[0] = __float2ll_rn(2.5f); out[1] = __mul24(0x1FFFFFF, 3);"
    assert_array_equal(launch(body, 2, block=(1,)), [2, -3])


def test_templates_are_found_by_their_names():
    source = "template <class T, int n> __global__ void fill(T *out, T value) { *out = n * value; }"
    out = cupy.zeros(1, "f4")
    module = cupy.RawModule(code=source, name_expressions=["fill<float, 3>"])
    module.get_function("fill<float, 3>")((1,), (1,), (out, np.float32(0.5)))
    assert out.item() == 1.5


def test_halves_convert_as_numpys_do():
    halves = np.arange(2**16, dtype="u2").view("f2")
    assert_array_equal(cupy.asarray(halves).astype("f8").get(), halves)
    finite = np.sort(halves[np.isfinite(halves)]).astype("f8")
    ties = (finite[1:] + finite[:-1]) / 2
    doubles = np.concatenate([finite, ties, ties * (1 + 1e-6), [65519.9, 65520, -1e9, np.inf, np.nan]])
    with np.errstate(over="ignore"):
        assert_array_equal(cupy.asarray(doubles).astype("f2").get(), doubles.astype("f2"))


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("erfinv", [-1, -0.999999, -0.3, 0, 1e-300, 0.49, 0.5, 1, 2]),
        ("erfcinv", [0, 1e-300, 1e-5, 0.999, 1.7, 2, 3]),
        ("erfcx", [-30, -3, 0, 5, 99, 101, 1e200, np.inf, np.nan]),
        ("ndtri", [0, 1e-200, 0.2, 0.9, 1]),
        ("i0", [-20, 0, 1, 700, np.nan]),
        ("i1", [-20, 0, 1e-9, 700]),
    ],
)
def test_functions_that_only_cuda_has(name, points):
    actual = getattr(cupyx.scipy.special, name)(cupy.asarray(points, "f8"))
    assert_allclose(actual.get(), getattr(scipy.special, name)(points), rtol=1e-12)


@pytest.mark.parametrize(
    ("before", "body", "cause"),
    [
        ("", 'asm("mov.u64 %0, %%globaltimer;" : "=l"(*out));', "rror"),
        ("#include <cooperative_groups.h>", "", "cooperative_groups.h"),
        ("", "*out = no_such_name;", "no_such_name"),
        ('extern "C" __device__ int elsewhere();', "*out = elsewhere();", "elsewhere"),
    ],
)
def test_what_the_host_cannot_build_is_refused_with_the_cause(before, body, cause):
    with pytest.raises(NotSimulatedError, match=rf"(?s)kernel probe needs a real GPU.*{cause}"):
        launch(body, 1, before=before)


def test_kernels_that_would_share_a_variable_are_refused():
    source = '__device__ int n = 0; extern "C" { __global__ void a() { n++; } __global__ void b(int *o) { *o = n; } }'
    module = cupy.RawModule(code=source)
    module.get_function("a")
    with pytest.raises(NotSimulatedError, match="__device__ variable"):
        module.get_function("b")
    with pytest.raises(NotSimulatedError):
        module.get_global("n")


def test_a_precompiled_kernel_is_refused(tmp_path):
    (tmp_path / "kernel.ptx").write_text(".version 8.0")
    with pytest.raises(NotSimulatedError, match="PTX"):
        cupy.RawModule(path=str(tmp_path / "kernel.ptx")).get_function("kernel")((1,), (1,), ())
