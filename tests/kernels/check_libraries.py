"""NumPy stands in for sorts, BLAS, FFTs and random numbers, in the order of the streams."""

import cupy
import cupy.cublas
import cupyx.scipy.fft
import cupyx.scipy.linalg
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from cupool.sim import NotSimulatedError

pytestmark = pytest.mark.usefixtures("sim")


def numbers(*shape, dtype="c16"):
    values = np.random.default_rng(shape).standard_normal((*shape, 2)).view("c16")[..., 0]
    return values if dtype == "c16" else values.real.astype(dtype)


CASES = {
    "sort": lambda xp, put: xp.sort(put([[3, np.nan, -1, np.inf], [0, 2, 2, -5]])),
    "argsort is stable": lambda xp, put: xp.argsort(put(np.arange(99.0) % 3), kind="stable"),
    "lexsort": lambda xp, put: xp.lexsort(put([[3.0, 1, 2, 0], [1, 1, 0, 1]])),
    "product": lambda xp, put: put(numbers(5, 3)).T @ put(numbers(5, 4)),
    "product of halves": lambda xp, put: put(np.eye(3, 4, dtype="f2")) @ put(np.arange(8, dtype="f2").reshape(4, 2)),
    "stacked products": lambda xp, put: put(numbers(6, 5, 3)) @ put(numbers(6, 3, 4)),
    "broadcast products": lambda xp, put: put(numbers(2, 1, 5, 3)) @ put(numbers(3, 3, 4)),
    "fft": lambda xp, put: xp.fft.fft(put(numbers(3, 10))),
    "inverse over leading axes": lambda xp, put: xp.fft.ifftn(put(numbers(4, 5, 3)), axes=(0, 1)),
    "fft in Fortran order": lambda xp, put: xp.fft.fft2(put(numbers(4, 5, 3)).T),
    "real fft": lambda xp, put: xp.fft.rfft2(put(numbers(2, 6, 7, dtype="f8"))),
    "real inverse of odd length": lambda xp, put: xp.fft.irfft2(put(np.fft.rfft2(numbers(6, 7, dtype="f8"))), (6, 7)),
}


@pytest.mark.parametrize("name", CASES)
def test_results_equal_numpys(name):
    actual, expected = CASES[name](cupy, cupy.asarray).get(), CASES[name](np, np.asarray)
    assert actual.dtype == expected.dtype
    assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("values", "order"), [([1, np.nan, 3, 1], [2, 0, 3, 1]), ([0, -(2**63), 5, 0], [2, 0, 3, 1])], ids=["float", "int"]
)
def test_descending_sorts_are_stable_and_put_nan_last(values, order):
    """CuPy asks for these from 14.3."""
    x, indices = cupy.asarray(values), cupy.empty(4, "i8")
    cupy.cuda.thrust.argsort(x.dtype, indices.data.ptr, x.data.ptr, 0, x.shape, True)
    cupy.cuda.thrust.sort(x.dtype, x.data.ptr, 0, x.shape, True)
    assert indices.tolist() == order
    assert_array_equal(x.get(), np.array(values)[order])


def test_blas_with_scalars_on_the_host_and_on_the_device():
    a, x, y = numbers(4, 3), numbers(3), numbers(4)
    blas, put = cupy.cublas, cupy.asarray
    for alpha in (2j, put(2j)):
        out = put(x)
        blas.gemv("H", alpha, put(np.asfortranarray(a)), put(y), 3, out)
        assert_allclose(out.get(), 2j * a.conj().T @ y + 3 * x)
    assert_allclose(blas.dotc(put(x), put(x[::-1])).get(), np.vdot(x, x[::-1]))
    assert_allclose(blas.nrm2(put(x), out=np.empty((), "f8")), np.linalg.norm(x))
    assert blas.iamax(put([1.0, -7, 3])).item() == 2
    assert_allclose(blas.geam("N", "N", 2, put(a), -1, put(a)).get(), a)
    assert_allclose(blas.syrk("N", put(a), lower=True).get(), np.tril(a @ a.T))


def test_a_triangular_solve():
    a, b = numbers(4, 4), numbers(4, 2)
    actual = cupyx.scipy.linalg.solve_triangular(cupy.asarray(a), cupy.asarray(b), "C", check_finite=False)
    assert_allclose(actual.get(), scipy.linalg.solve_triangular(a, b, "C"))


DRAWS = {
    "rand": (lambda seed: cupy.random.RandomState(seed).rand(4000), scipy.stats.uniform()),
    "normal": (lambda seed: cupy.random.RandomState(seed).normal(3, 2, 4000), scipy.stats.norm(3, 2)),
    "Generator.random": (lambda seed: cupy.random.default_rng(seed).random(4000), scipy.stats.uniform()),
    "Generator.beta": (lambda seed: cupy.random.default_rng(seed).beta(2.0, 5.0, 4000), scipy.stats.beta(2, 5)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_follow_their_distribution_and_their_seed(name):
    draw, distribution = DRAWS[name]
    first, again, other = (draw(seed).get() for seed in (1, 1, 2))
    assert scipy.stats.kstest(first, distribution.cdf).pvalue > 1e-4
    assert (first == again).all() and not (first == other).any()


def test_a_generator_goes_on_and_takes_arrays_of_parameters():
    generator = cupy.random.default_rng(0)
    assert set(generator.integers(-1, 2, 100).tolist()) == {-1, 0, 1}
    assert generator.standard_normal().item() != generator.standard_normal().item()
    counts = generator.poisson(cupy.asarray([1000.0, 7, 1])[::-2], (2000, 2))
    assert_allclose(counts.get().mean(axis=0), [1, 1000], rtol=0.1)


WORK = {
    "kernel": lambda x: x + x,
    "sort": lambda x: (x.sort(), x)[1],
    "product": lambda x: x @ x,
    "fft": lambda x: cupyx.scipy.fft.fft(x),
}


@pytest.mark.parametrize("name", WORK)
def test_work_waits_its_turn_and_hides_no_race(sim, name):
    work, old, new = WORK[name], numbers(4, 4), numbers(2, 8).reshape(4, 4)
    expected, x, replacement = work(cupy.asarray(new)).get(), cupy.asarray(old), cupy.asarray(new)
    cupy.cuda.Device().synchronize()
    waits = sim.waits()
    with cupy.cuda.Stream(non_blocking=True) as slow:
        result = work(x)
    assert sim.waits() == waits
    x.data.copy_from_device_async(replacement.data, x.nbytes)
    cupy.cuda.Stream.null.synchronize()
    assert_array_equal(result.get(slow), expected)


@pytest.mark.parametrize("name", WORK)
def test_a_graph_replays_the_work_on_new_data(name):
    work = WORK[name]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(numbers(4, 4))
        work(x)
        stream.begin_capture()
        result = work(x)
        graph = stream.end_capture()
        for values in (numbers(16).reshape(4, 4), numbers(8, 2).reshape(4, 4)):
            x.set(values)
            graph.launch()
            assert_array_equal(result.get(), work(cupy.asarray(values)).get())


def test_each_replay_draws_new_numbers():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        generator, state = cupy.random.default_rng(0), cupy.random.RandomState(0)
        stream.begin_capture()
        draws = generator.random(2), state.rand(2)
        graph = stream.end_capture()
        seen = set()
        for _ in range(3):
            graph.launch()
            seen.update(*(draw.tolist() for draw in draws))
    assert len(seen) == 12


@pytest.mark.parametrize(
    ("call", "library"),
    [
        (cupy.linalg.cholesky, "cuSOLVER"),
        (lambda x: cupy.linalg.inv(x[None]), "cuBLAS"),
        (lambda x: cupy.cuda.cub.device_reduce(x), "CUB"),
        (lambda x: cupy.cuda.cusparse.create(), "cuSPARSE"),
        (lambda x: cupy.cuda.cufft.XtPlanNd(), "cuFFT"),
    ],
)
def test_the_rest_is_refused(call, library):
    with pytest.raises(NotSimulatedError, match=library):
        call(cupy.asarray(np.eye(3)))
