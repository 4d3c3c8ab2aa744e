"""The comparison of programs and the search can tell a bad pool, and give a reproducer that runs."""

import contextlib
import dataclasses

import pytest

from bench.search import command, compose, judge, phases
from cupool import sim
from cupool.cli._bench import _compare, _contenders, _details

MiB, GiB = 2**20, 2**30
pytestmark = pytest.mark.usefixtures("sim")


def cupys_pool(change):
    """CuPy's pool, whose `allocate` is `change(pool, size)`."""
    (cupy,) = _contenders.rivals(on_gpu=False)

    @contextlib.contextmanager
    def open_pool(limit):
        with cupy.open(limit) as pool:
            yield dataclasses.replace(pool, allocate=lambda size: change(pool, size))

    return _contenders.Contender("changed", open_pool)


def wasteful(pool, size):
    return pool.allocate(2 * size if size > GiB else size)


def forgetful(pool, size):
    pool.trim()
    return pool.allocate(size)


def two_sizes(job):
    job.array(100 * MiB)
    job.kept.append(job.array(2 * MiB))
    job.array(3 * GiB)


def test_the_figures_and_bounds_are_those_worked_out_by_hand():
    result = _compare.compare(two_sizes, cupys_pool(wasteful))
    theirs, needed = result["pools"]["CuPy"], 3 * GiB + 100 * MiB
    assert result["live_bytes"] == 3 * GiB + 2 * MiB
    assert result["least_gpu_seconds"] == pytest.approx(2 * needed / 3e12 + 5e-6)
    assert theirs["held_bytes"] == theirs["fit_bytes"] == needed
    assert theirs["driver_seconds"]["optimistic"] == pytest.approx(62e-6)
    assert result["bounds"] == {
        "fit_bytes": int(1.03 * needed) + 16 * MiB,
        "held_bytes": int(1.1 * needed) + 16 * MiB,
        "driver_seconds": pytest.approx(0.3 + 2 * 400.88e-6 + 0.02 * result["least_gpu_seconds"]),
    }
    assert [line for line in _details.program_lines([{"name": "two_sizes", **result}]) if "breaks" in line] == [
        "two_sizes breaks the bound on the GPU needed.",
        "two_sizes breaks the bound on the memory held.",
    ]
    assert sim.held_bytes() < 100 * MiB


def test_only_a_program_whose_arrays_cross_streams_may_hold_more():
    (cupy,) = _contenders.rivals(on_gpu=False)
    crossing = _compare.run(lambda job: phases.hand_over(job, GiB, 0, 1, 3), cupy)
    apart = _compare.run(lambda job: phases.workers(job, GiB // 2, 0, 1, 3, 0), cupy)
    assert [_compare.held_bound(run) // (GiB // 10) for run in (crossing, apart)] == [25, 11]


@pytest.mark.parametrize(("change", "kinds"), [(wasteful, {"held", "fit"}), (forgetful, {"time"})])
def test_a_bad_pool_is_caught_and_the_program_shrunk(tmp_path, change, kinds):
    loop = {"size": 2 * GiB + 5, "spread": 0, "width": 1, "steps": 400, "result": 0, "trim_every": 0}
    program = compose.Composed(24 * GiB, (("one_array", {"size": MiB, "keep": True}), ("loop", loop)))
    pool = cupys_pool(change)
    found = judge.breaches(program, program.device, pool)
    assert {breach.kind for breach in found} == kinds
    shrunk, _ = judge.shrink(program, found[0], pool)
    ((name, arguments),) = shrunk.phases
    assert (name, arguments["size"]) == ("loop", 2 * GiB)
    (tmp_path / "found.py").write_text(shrunk.source())
    assert command.run_file(str(tmp_path / "found.py"), pool)


def test_the_manuals_summary_counts_each_program_once(monkeypatch):
    program = compose.Composed(24 * GiB, (("one_array", {"size": 2 * GiB, "keep": True}),))
    monkeypatch.setattr(compose, "from_seed", lambda seed: program)
    assert command.summary(range(7, 9)).startswith("None of the 2 programs of `python -m bench search --first 7 ")
    monkeypatch.setattr(_contenders, "cupool", lambda: cupys_pool(wasteful))
    summary = command.summary(range(7, 9))
    assert ", 2 break a bound." in summary and "| Memory held | 2 | 1.81 |\n| Driver time | 0 | - |" in summary


def test_seeds_are_repeatable_and_reach_every_phase():
    programs = [compose.from_seed(seed) for seed in range(command.QUICK)]
    assert programs == [compose.from_seed(seed) for seed in range(command.QUICK)]
    defined = {name for name, value in vars(phases).items() if getattr(value, "__module__", "") == phases.__name__}
    assert {name for program in programs for name, _ in program.phases} == defined - {"_sizes"}
