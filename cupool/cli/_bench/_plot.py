"""A picture of memory held over time, one panel a trace."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cupool._util.errors import CupoolError
from cupool._util.text import printable
from cupool.cli._bench._measure import Measurement
from cupool.cli._bench._run import Results
from cupool.cli._bench._script import Script

_FORMATS = ("png", "svg", "pdf")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")  # told apart by the colour-blind too
Sizes = NDArray[np.int64]


def file_format(path: Path) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in _FORMATS:
        raise CupoolError(f"cannot draw {path}: the name must end in one of {', '.join(f'.{s}' for s in _FORMATS)}")
    return suffix


def render(results: Results, kind: str) -> bytes:
    count = len(results.traces)
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(8, 5.5 * columns), 3.2 * rows + 0.8), layout="constrained")
    for number, (script, measurements) in enumerate(results.traces, 1):
        _panel(figure.add_subplot(rows, columns, number), script, measurements)
    where = "simulator" if results.machine.simulated else results.machine.name
    figure.suptitle(f"Memory held over the first pass ({where})")
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=110)
    return picture.getvalue()


def _panel(axes: Any, script: Script, measurements: dict[str, Measurement]) -> None:
    trace = script.trace
    power = min(max(trace.peak_live_bytes.bit_length() - 1, 0) // 10, 4)
    unit = 1024.0**power
    live, held = curves(script, measurements)
    axes.fill_between(*envelope(live / unit), step="post", color="0.8", linewidth=0, label="live")
    for colour, (name, sizes) in zip(_COLOURS, held.items(), strict=False):
        label = f"{name}: {sizes.max() / trace.peak_live_bytes:.2f} × live"
        axes.step(*envelope(sizes / unit), where="post", color=colour, label=label)
    axes.set_title(printable(script.name, 50), parse_math=False, fontsize="medium")
    axes.set(
        xlabel="Allocations and frees so far", ylabel=("B", "KiB", "MiB", "GiB", "TiB")[power], xlim=(0, len(trace))
    )
    axes.set_ylim(0, axes.get_ylim()[1] * 1.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", ncols=3, fontsize="small", frameon=False)


def curves(script: Script, measurements: dict[str, Measurement]) -> tuple[Sizes, dict[str, Sizes]]:
    """The bytes live after each event, and the bytes that each pool holds then."""
    trace = script.trace
    latest_allocation = np.cumsum(trace.is_allocation) - 1
    held = {name: np.array(row.held)[latest_allocation] for name, row in measurements.items() if row.held}
    return np.cumsum(np.where(trace.is_allocation, trace.size, -trace.size)), held


def envelope(values: NDArray[np.float64], points: int = 1500) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The largest value in each stretch, so that no peak is lost. The last one is repeated, to close its step."""
    starts = np.arange(0, len(values), math.ceil(len(values) / points))
    highs = np.maximum.reduceat(values, starts)
    return np.append(starts, len(values)), np.append(highs, highs[-1])
