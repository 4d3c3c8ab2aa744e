"""`cupool plan`: lay out buffers whose sizes and lifetimes are known."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cupool._util.sizes import format_bytes, parse_bytes
from cupool.cli import _output

if TYPE_CHECKING:
    from cupool.plan._buffers import Table
    from cupool.plan._plan import Kind, Plan

_MOST_SECONDS_A_ROW = 3e-6


def _alignment(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    try:
        return None if value is None else parse_bytes(value, "alignment")
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def _seconds(context: click.Context, parameter: click.Parameter, value: float) -> float:
    if not value >= 0:
        raise click.BadParameter(f"must be 0 or more seconds, not {value}")
    return value


@click.command(short_help="Lay out buffers with known lifetimes in the least memory.")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=_output.output_path, help="Write the rows, with an offset column, to this CSV.")
@click.option(
    "--time-limit",
    type=float,
    default=10.0,
    show_default=True,
    callback=_seconds,
    metavar="SECONDS",
    help="Stop after this many seconds, with the best plan found.",
)
@click.option(
    "--alignment",
    callback=_alignment,
    metavar="BYTES",
    help="Align every offset.  [default: 1 for a lifetime file, 512 for a trace]",
)
@click.option(
    "--blobs",
    is_flag=True,
    help="Use a few separate allocations (blobs), which buffers take turns with, instead of one large one.",
)
@click.option("--plot", type=_output.output_path, help="Draw the packing in this PNG, SVG or PDF file.")
@click.option("--save", type=_output.output_path, help="Save the plan as JSON, for cupool.plan.Plan.load.")
@_output.force_option
@_output.json_option
def command(
    file: Path,
    output: Path | None,
    time_limit: float,
    alignment: int | None,
    blobs: bool,
    plot: Path | None,
    save: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Plan the buffers in FILE: a CSV of id,lower,upper,size, or an allocation trace.

    The search ends early at the lower bound. Ctrl-C ends it too, and keeps the best plan so far.
    """
    start = time.monotonic()
    from cupool._util.text import printable
    from cupool.plan import _export
    from cupool.plan._search import read_table

    targets = [path for path in (output, save, plot) if path]
    for path in targets:
        _output.check_output(path, force)
    if len({path.resolve() for path in targets}) < len(targets):
        raise click.UsageError("--output, --save and --plot must name different files")
    if plot and plot.suffix[1:].lower() not in _export.PLOT_FORMATS:
        raise click.BadParameter(f"{plot} must end in .png, .svg or .pdf", param_hint="--plot")

    reading = time.monotonic()
    rows, table, warnings = read_table(file, alignment)
    # Checking and writing the plan take longer than reading its rows did, by about these factors.
    reserve = min(time.monotonic() - reading, _MOST_SECONDS_A_ROW * len(rows)) * (3.5 if save else 1.75)
    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    with _interruption() as interrupted:
        seconds = start + time_limit - time.monotonic() - reserve
        plan = _search(table, "blobs" if blobs else "offsets", seconds, interrupted)
        plan.check()
        result = _summary(plan, time.monotonic() - start, interrupted.is_set())
        _write(output, lambda path: _export.write_csv(plan, rows, path))
        _write(save, plan.save)
        _write(plot, lambda path: _export.draw(plan, file.name, path))
    if as_json:
        _output.print_json(result)
    else:
        _print(result, targets)


def _write(path: Path | None, writer: Callable[[Path], None]) -> None:
    try:
        if path:
            writer(path)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _interruption() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, and a second one aborts."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        event.set()

    before = signal.signal(signal.SIGINT, handle)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, before)


def _search(table: "Table", kind: "Kind", seconds: float, interrupted: threading.Event) -> "Plan":
    from cupool.plan._search import search

    start = shown = time.monotonic()
    with _output.progress() as bar:
        task = bar.add_task(f"Planning {len(table.names):,} buffers", total=seconds if 0 < seconds < math.inf else None)

        def report(size: int, bound: int) -> bool:
            nonlocal shown
            now, text = time.monotonic(), f"Best so far: {format_bytes(size)}, {size / bound:.4f} × the bound"
            bar.update(task, completed=now - start, description=text)
            if bar.disable and now - shown >= 2:  # a log gets a line now and then
                shown = now
                click.echo(text, err=True)
            return interrupted.is_set()

        return search(table, kind, seconds, report)


def _summary(plan: "Plan", seconds: float, interrupted: bool) -> dict[str, Any]:
    from cupool.plan._export import end_to_end

    return {
        "kind": plan.kind,
        "buffers": len(plan),
        "blobs": len(plan.blobs),
        "size": plan.size,
        "extent": end_to_end(plan)[1],
        "lower_bound": plan.lower_bound,
        "ratio": plan.size / plan.lower_bound if plan.lower_bound else 1.0,
        "seconds": round(seconds, 3),
        "interrupted": interrupted,
    }


def _print(result: dict[str, Any], written: list[Path]) -> None:
    from cupool._util.text import plural

    size, bound = result["size"], result["lower_bound"]
    where = plural(result["blobs"], "blob") if result["kind"] == "blobs" else "one arena"
    verdict = "at the lower bound" if size == bound else f"{result['ratio']:.4f} × the lower bound of {bound:,} bytes"
    click.echo(f"{plural(result['buffers'], 'buffer')} in {where}: {format_bytes(size)} ({size:,} bytes), {verdict}")
    if result["extent"] > size:
        click.echo(f"With the padding that aligns them, the blobs take {result['extent']:,} bytes in one allocation.")
    if result["interrupted"]:
        click.echo("Interrupted: this is the best plan so far.")
    for path in written:
        click.echo(f"Wrote {path}")
