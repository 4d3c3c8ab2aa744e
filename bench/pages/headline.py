"""The README's table and plot."""

import io
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from bench import markdown
from bench.memory import replays
from bench.memory.replays import POOLS
from cupool.cli._bench import _machine, _plot, _run

PICTURE = "docs/images/held.svg"
JOBS = {
    "cupy_tomography": "Filters on tomography scans of varying size",
    "programs/cucim_restore": "Deconvolution with cuCIM",
    "programs/httomo_pipeline": "A synchrotron's pipeline, with HTTomolibGPU",
    "programs/spectral_flow": "A spectral flow solver",
    "programs/sirt_tomography": "An iterative reconstruction",
}
PLOTTED = "cupy_tomography"
_COLOURS = {"CuPy": "#d55e00", "cupool": "#0072b2"}
_GIB = 2**30


def _path(job: str) -> Path:
    return replays.FOLDER / f"{job}.csv.gz"


def block() -> str:
    def row(job: str) -> list[str]:
        trace = replays.replay(_path(job))
        sizes = trace["peak_live_bytes"], *(trace["pools"][name]["fit_bytes"] for name in POOLS)
        return [JOBS[job], *(f"{size / _GIB:.1f} GiB" for size in sizes)]

    titles = ["Job, on the simulator", "Its arrays", *(f"GPU needed with {title}" for title in POOLS.values())]
    description = "The memory that each pool holds during the first of these jobs, and the memory of the live arrays"
    caption = (
        "The plot shows the first job, where the pools differ most. Given room, CuPy's pool holds more than it needs."
    )
    return "\n\n".join([markdown.table(titles, map(row, JOBS)), caption, f"![{description}]({PICTURE})"])


def picture() -> bytes:
    settings = _run.Settings(passes=1, fit=False, nearly_full=False, costs="typical")
    results = _run.run([_path(PLOTTED)], settings, _machine.Simulator(costs=settings.costs), watch=True)
    ((script, measurements),) = results.traces
    live, held = _plot.curves(script, measurements)

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.add_subplot()
    progress, sizes = _plot.envelope(live / _GIB, points=400)
    axes.fill_between(100 * progress / len(live), sizes, step="post", color="0.7", linewidth=0, label="Live arrays")
    for name, title in POOLS.items():
        progress, sizes = _plot.envelope(held[name] / _GIB, points=400)
        label = f"Held by {title}: up to {np.max(sizes):.1f} GiB"
        axes.step(100 * progress / len(live), sizes, where="post", color=_COLOURS[name], linewidth=2, label=label)
    axes.set_title(f"{JOBS[PLOTTED]}, on a simulated {_machine.ROOMY // _GIB} GiB GPU", fontsize="medium")
    axes.set(xlabel="Progress of the job, in % of its allocations and frees", ylabel="GiB", xlim=(0, 100))
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)

    drawing = io.BytesIO()
    # Text stays text, which keeps the file small. The salt and the missing date keep it the same from run to run.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cupool"}):
        figure.savefig(drawing, format="svg", metadata={"Date": None, "Creator": None})
    return drawing.getvalue()
