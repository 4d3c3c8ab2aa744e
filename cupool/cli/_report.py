"""`cupool report`"""

import os
from pathlib import Path

import click

from cupool.cli import _output


@click.command("report")
@click.argument("trace", type=click.Path(path_type=Path))
@click.option("--html", type=_output.output_path, metavar="FILE", help="Write a page that works offline.")
@click.option("--pytorch", type=_output.output_path, metavar="FILE", help="Write a snapshot for PyTorch's viewer.")
@click.option("--device", type=click.IntRange(0), metavar="N", help="Report on this device alone.")
@_output.json_option
@_output.force_option
def command(
    trace: Path, html: Path | None, pytorch: Path | None, device: int | None, as_json: bool, force: bool
) -> None:
    """Show where the memory went in a trace.

    TRACE comes from `cupool run --trace` or `cupool.record`, or is an RMM log or a PyTorch memory snapshot.
    """
    # Nothing here multiplies matrices, and starting BLAS's threads takes as long as reading a small trace.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from cupool.trace import _export, _files, _read, _summarise, _terminal

    paths = [path.resolve() for path in (trace, html, pytorch) if path]
    if len(set(paths)) < len(paths):
        raise click.UsageError("the trace and each output must be different files")
    _output.check_output(html, force)
    _output.check_output(pytorch, force)

    with _output.progress() as progress:
        task = progress.add_task("Reading", total=None)
        log = _read.open_log(trace, lambda done, total: progress.update(task, completed=done, total=total or None))
        export = _export.Export(log)
        summary = _summarise.summarise(log, device, export.add if pytorch else None)
    for warning in summary.warnings:
        click.echo(f"Warning: {warning}", err=True)
    shown = summary.relative_to(str(Path.cwd()))
    if as_json:
        _output.print_json(summary.as_json())
    else:
        click.echo("\n".join(_terminal.report_lines(shown)))
    if html:
        from cupool.trace import _page

        _files.write_whole(html, _page.render(shown).encode())
        click.echo(f"Wrote {html}", err=True)
    if pytorch:
        _files.write_whole(pytorch, export.dumps())
        click.echo(f"Wrote {pytorch}", err=True)
