"""`cupool report`"""

import atexit
import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from cupool.cli import _output

_QUIET_SECONDS = 1


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """The bar starts only once reading has proved slow, and only on a terminal."""
    start, bar = time.monotonic(), None
    with contextlib.ExitStack() as stack:

        def show(done: int, total: int) -> None:
            nonlocal bar
            if bar is None and time.monotonic() - start > _QUIET_SECONDS and sys.stderr.isatty():
                bar = stack.enter_context(_output.progress())
                bar.add_task("Reading", total=total or None)
            if bar:
                bar.update(bar.task_ids[0], completed=done)

        yield show


@click.command("report")
@click.argument("trace", type=click.Path(path_type=Path))
@click.argument("after", type=click.Path(path_type=Path), required=False)
@click.option("--compare", is_flag=True, help="Show which stacks grew or shrank from TRACE to AFTER.")
@click.option("--html", type=_output.output_path, metavar="FILE", help="Write a page that works offline.")
@click.option("--pytorch", type=_output.output_path, metavar="FILE", help="Write a snapshot for PyTorch's viewer.")
@click.option("--device", type=click.IntRange(0), metavar="N", help="Report on this device alone.")
@_output.json_option
@_output.force_option
def command(
    trace: Path,
    after: Path | None,
    compare: bool,
    html: Path | None,
    pytorch: Path | None,
    device: int | None,
    as_json: bool,
    force: bool,
) -> None:
    """Show where the memory went in a trace.

    TRACE comes from `cupool run --trace` or `cupool.record`, or is an RMM log or a PyTorch memory snapshot.
    """
    if compare != (after is not None):
        raise click.UsageError("give one trace, or two as in `cupool report --compare BEFORE AFTER`")
    if compare and (html or pytorch):
        raise click.UsageError("--html and --pytorch show one trace, so they cannot go with --compare")
    # Nothing here multiplies matrices, and starting BLAS's threads takes as long as reading a small trace.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from cupool._util import files
    from cupool.trace import Report

    atexit.register(gc.freeze)  # spares the exit a slow garbage collection of NumPy's modules

    paths = [path.resolve() for path in (trace, html, pytorch) if path]
    if len(set(paths)) < len(paths):
        raise click.UsageError("the trace and each output must be different files")
    _output.check_output(html, force)
    _output.check_output(pytorch, force)

    def read(path: Path) -> Report:
        with _progress() as progress:
            folder = str(Path.cwd())
            return Report(path, folder=folder, device=device, page=bool(html), pytorch=bool(pytorch), progress=progress)

    report = read(trace)
    shown = read(after).compared_with(report) if after else report
    for warning in shown.warnings:
        click.echo(f"Warning: {warning}", err=True)
    if as_json:
        _output.print_json(shown.as_json())
    else:
        click.echo(shown.text())
    if html:
        files.write_whole(html, report.page())
        click.echo(f"Wrote {html}", err=True)
    if pytorch:
        files.write_whole(pytorch, report.pytorch())
        click.echo(f"Wrote {pytorch}", err=True)
