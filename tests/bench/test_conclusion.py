"""The sentence that ends `cupool bench` also tells where cupool saves nothing, or loses."""

import pytest

from cupool.cli._bench._conclusion import sentence
from cupool.cli._bench._rows import Cost, Row

GiB = 2**30
FAILS = Cost(problem="out of memory")


def cost(needed, held=20, seconds=0.0):
    return Cost(int(needed * GiB), held * GiB, seconds)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (
            [cost(7.5, seconds=1.25)],
            "needs 7.50 GiB of GPU memory where CuPy's pool needs 10.00 GiB, and it spends 0.25 s longer in the driver",
        ),
        (
            [cost(11)],
            "needs 11.00 GiB of GPU memory where CuPy's pool needs 10.00 GiB, so it saves nothing here, "
            "and it spends no longer in the driver",
        ),
        (
            [cost(5), cost(8, seconds=3), cost(9.95), cost(12)],
            "needs 20% to 50% less GPU memory than CuPy's pool on 2 of the 4 jobs, 20% more on 1 and the same on 1, "
            "and it spends up to 2.00 s longer in the driver",
        ),
        (
            [cost(10), cost(10, held=30)],
            "needs the same GPU memory as CuPy's pool on all 2 jobs, it holds 50% more of a roomy GPU on 1 job, "
            "and it spends no longer in the driver",
        ),
        (
            [cost(5), FAILS],
            "needs 50% less GPU memory than CuPy's pool on 1 of the 2 jobs, it spends no longer in the driver, "
            "and it fails on 1 job where CuPy's pool does not",
        ),
    ],
)
def test_against_a_pool_that_needs_10_gib_and_one_second(ours, expected):
    rows = [Row("job", 5 * GiB, {"CuPy": cost(10, seconds=1), "cupool": each}) for each in ours]
    assert sentence(rows, simulated=True, timed=True) == f"On the simulator, cupool {expected}."


@pytest.mark.parametrize(
    ("pools", "expected"),
    [
        ({"CuPy": FAILS, "cupool": cost(5)}, "completes this job where CuPy's pool fails"),
        ({"CuPy": FAILS, "cupool": FAILS}, "fails, as CuPy's pool does, on this job"),
        ({"cupool": cost(5)}, "was measured alone, so there is no saving to report"),
    ],
)
def test_with_nothing_to_compare(pools, expected):
    assert sentence([Row("job", GiB, pools)], simulated=False, timed=True) == f"On this GPU, cupool {expected}."
