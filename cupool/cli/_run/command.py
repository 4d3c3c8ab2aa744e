"""`cupool run`"""

import os
import shlex
from pathlib import Path
from typing import Any

import click

from cupool._alloc.options import BACKENDS, COMPACT_MODES, DEFAULT_SLACK, device_options
from cupool._util.sizes import parse_bytes
from cupool._util.text import printable
from cupool.cli import _output
from cupool.cli._run import _outputs, _target
from cupool.cli._run._launch import launch
from cupool.cli._run._settings import Settings

_LIBRARIES = ("cupy", "torch", "numba", "rmm")


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-m", "as_module", is_flag=True, help="PROGRAM is a module, as with python -m.")
@click.option("--savings", is_flag=True, help="Say how large a GPU the job needs with CuPy's pool, and with cupool.")
@click.option("--backend", type=click.Choice(BACKENDS), help="Where the pool gets its memory.")
@click.option("--limit", metavar="SIZE", help="The most memory held per device, such as 8GiB or 80%.")
@click.option("--cache-limit", metavar="SIZE", help="The most idle memory kept per device.")
@click.option("--slack", type=float, help="How much more than its arrays' peak the pool may hold, as a fraction.")
@click.option("--move-budget", type=float, help="The share of the GPU's time that joining free memory may take.")
@click.option("--compact", type=click.Choice(COMPACT_MODES), help="Whether a full pool may move live arrays.")
@click.option("--overflow", metavar="SIZE", help="How much host memory may hold arrays when the device is full.")
@click.option("--libraries", default="cupy", metavar="LIST", help="Which of cupy,torch,numba,rmm allocate from cupool.")
@click.option("--simulate", metavar="SIZE", help="A dry run with no GPU, on a simulated device of this size.")
@click.option("--compute", is_flag=True, help="In a dry run, compute on the CPU, so that reads give true values.")
@click.option("--devices", type=click.IntRange(1, 16), metavar="N", help="How many devices a dry run has.")
@click.option("--trace", type=_output.output_path, metavar="FILE", help="Write a trace; gzipped if it ends in .gz.")
@click.option("--html", type=_output.output_path, metavar="FILE", help="Write a report page.")
@_output.json_option
@_output.force_option
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    as_module: bool,
    savings: bool,
    libraries: str,
    simulate: str | None,
    compute: bool,
    devices: int | None,
    trace: Path | None,
    html: Path | None,
    as_json: bool,
    force: bool,
    program: str,
    args: tuple[str, ...],
    **pool_options: Any,
) -> None:
    """Run a program on cupool, and show which of its lines held the memory.

    PROGRAM is a Python file or any command, such as a console script, a shell script or mpirun.
    Options go before PROGRAM. Everything after it belongs to the program.
    """
    pool = {name: value for name, value in pool_options.items() if value is not None}
    try:
        device_options(**{"backend": "auto", "limit": None, "cache_limit": None, "slack": DEFAULT_SLACK, **pool})
        capacity = None if simulate is None else parse_bytes(simulate, "--simulate")
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if capacity is not None and capacity < 1 << 20:
        raise click.UsageError(f"--simulate {simulate} is only {capacity} bytes; give a unit, as in 16GiB")
    if devices and capacity is None:
        raise click.UsageError("--devices needs --simulate; on real GPUs, set CUDA_VISIBLE_DEVICES")
    if compute and capacity is None:
        raise click.UsageError("--compute needs --simulate, as in --simulate 16GiB --compute")
    if compute:
        from cupool.sim._kernels import find_compiler

        find_compiler()  # its error should come before the program starts
    names = list(dict.fromkeys(name.strip().lower() for name in libraries.split(",")))
    if not set(names) <= set(_LIBRARIES):
        raise click.UsageError(f"--libraries must list some of {', '.join(_LIBRARIES)}, not {libraries!r}")
    words = None if as_module else _target.as_command(program)
    if trace and _outputs.is_special(trace) and (words or savings):
        raise click.UsageError(
            f"--trace {trace} is not a regular file, which {'--savings' if savings else program} needs"
        )
    paths = [path.resolve() for path in (None if as_module else Path(program), trace, html) if path]
    if len(set(paths)) < len(paths):
        raise click.UsageError("the program and each output must be different files")
    if html:
        html = _outputs.for_this_rank(html)
        _output.check_output(html, force)
    trace_lock = -1
    if trace:
        trace, trace_lock = _reserve_trace(_outputs.for_this_rank(trace), force)

    arguments = [*(["-m"] if as_module else []), program, *args]
    settings = Settings(
        pool=pool,
        libraries=names,
        title=shlex.join(arguments)[:200],
        folder=str(Path.cwd()),
        is_command=words is not None,
        simulate=capacity,
        compute=compute,
        devices=devices or 1,
        trace=str(trace.absolute()) if trace else None,
        html=str(html.absolute()) if html else None,
        savings=savings,
        as_json=as_json,
        force=force,
        pid=os.getpid(),
        trace_lock=trace_lock,
        html_version=_outputs.version(html) if html else "",
    )
    if words:
        launch(settings, [*words, *args])
    launch(settings, arguments if as_module or not program.startswith("-") or program == "-" else ["--", *arguments])


def _reserve_trace(path: Path, force: bool) -> tuple[Path, int]:
    """The file that this run will write, and the descriptor that keeps other runs from it, or -1."""
    _output.check_output(path, force=True)
    try:
        lock = _outputs.lock(path)
        if lock is None:
            own = _outputs.create_numbered(path, os.getpid())
            click.echo(
                f"cupool: another run is writing {printable(str(path))}, so this one writes {printable(own.name)}",
                err=True,
            )
            return own, -1
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
    if path.stat().st_size:
        _output.check_output(path, force)
    return path, lock
