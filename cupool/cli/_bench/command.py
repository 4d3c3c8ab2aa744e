"""`cupool bench`"""

from pathlib import Path

import click
from rich.markup import escape

from cupool._alloc.options import BACKENDS, DEFAULT_MOVE_BUDGET, DEFAULT_SLACK
from cupool.cli import _output


@click.command("bench", context_settings={"show_default": True})
@click.argument("traces", nargs=-1, metavar="[TRACE]...", type=click.Path(path_type=Path))
@click.option("--details", is_flag=True, help="Also show the first and last pass, a nearly full GPU, and the programs.")
@click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="cupool's backend.")
@click.option("--slack", type=float, default=DEFAULT_SLACK, help="cupool's slack: a fraction, or inf.")
@click.option(
    "--move-budget", type=float, default=DEFAULT_MOVE_BUDGET, help="cupool's move_budget: a fraction, or inf."
)
@click.option("--compact", is_flag=True, help="Let cupool move live memory on a full device.")
@click.option("--passes", type=click.IntRange(1), default=8, metavar="N", help="Replays of each trace on one pool.")
@click.option("--fit/--no-fit", default=True, help="Search for the smallest device, which takes most of the time.")
@click.option("--rivals/--no-rivals", default=True, help="Measure the other pools too.")
@click.option("--simulate", is_flag=True, help="Use the simulator even if there is a GPU.")
@click.option("--busy", is_flag=True, help="Simulate a GPU that finishes its work only when waited for.")
@click.option("--catch-up", type=click.IntRange(1), metavar="N", help="As --busy, but it also finishes every N events.")
@click.option(
    "--costs",
    type=click.Choice(["free", "optimistic", "typical", "slow", "blocking"]),
    help="Simulate driver calls that cost this much.  [default: typical]",
)
@click.option(
    "--programs/--no-programs",
    default=None,
    help="Run the bundled programs in place of the bundled traces, or not at all. They need the simulator.",
)
@click.option(
    "--plot", type=_output.output_path, metavar="FILE", help="Draw memory held over time: .png, .svg or .pdf."
)
@_output.json_option
@_output.force_option
def command(
    traces: tuple[Path, ...],
    details: bool,
    backend: str,
    slack: float,
    move_budget: float,
    compact: bool,
    passes: int,
    fit: bool,
    rivals: bool,
    simulate: bool,
    busy: bool,
    catch_up: int | None,
    costs: str | None,
    programs: bool | None,
    plot: Path | None,
    as_json: bool,
    force: bool,
) -> None:
    """Compare cupool with CuPy's pool on allocation traces.

    TRACE comes from `cupool run --trace`, or is an RMM log or a PyTorch memory snapshot. With none, a few bundled
    traces are replayed. This uses the GPU if there is one, and the simulator otherwise.
    """
    from cupool._util.files import write_whole
    from cupool._util.text import printable
    from cupool.cli._bench import _details, _machine, _overview, _run, _script

    if plot:
        from cupool.cli._bench import _plot

        kind = _plot.file_format(plot)
        if plot.resolve() in {trace.resolve() for trace in traces}:
            raise click.UsageError("the plot and the traces must be different files")
        if programs and not traces:
            raise click.UsageError("--plot draws traces, and --programs alone replays none")
    _output.check_output(plot, force)

    busy = busy or bool(catch_up)
    machine = _machine.choose(simulate or bool(costs or programs), busy, costs or "typical")
    if programs and not (machine.has_cupy and rivals):
        raise click.UsageError("--programs compares with CuPy's pool, so it needs CuPy and cannot go with --no-rivals")
    paths = traces if traces or programs else _script.BUNDLED
    everything = details or as_json
    if programs is None:
        programs = everything and not traces and machine.simulated and machine.has_cupy and rivals
    settings = _run.Settings(
        backend=backend,
        slack=slack,
        passes=passes,
        busy=busy,
        catch_up=catch_up,
        fit=fit,
        rivals=rivals,
        costs=costs or "typical",
        programs=programs,
        move_budget=move_budget,
        compact=compact,
        nearly_full=everything,
    )
    with _output.progress() as progress:
        task = progress.add_task("Starting", total=None)

        def show(label: str, done: int, total: int) -> None:
            # rich reads a description as markup, and a file's name must stay text.
            progress.update(task, description=escape(printable(label, 50)), completed=done, total=total)

        results = _run.run(paths, settings, machine, bool(plot), show)
    for note in results.notes:
        click.echo(f"Warning: {note}", err=True)
    figures = results.as_json()
    if as_json:
        _output.print_json(figures)
    else:
        click.echo("\n".join(_details.lines(figures) if details else _overview.lines(figures)))
    if plot:
        write_whole(plot, _plot.render(results, kind))
        click.echo(f"Wrote {plot}", err=True)
