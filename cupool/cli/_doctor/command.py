"""`cupool doctor`"""

import dataclasses
import sys

import click

from cupool.cli import _output

_SECONDS = 60.0
_SIMULATED_SECONDS = 300.0  # the simulator compiles kernels with the host's C++ compiler
_SHARE_FOR_CHECKS = 0.85  # the rest is for examining the installation


@click.command("doctor")
@click.option(
    "--check",
    is_flag=True,
    help="Also test the first GPU for everything that cupool relies on, and time the driver. If no other program is "
    "using the GPU, this fills its memory for a moment.",
)
@click.option("--simulate", is_flag=True, help="Use the simulator even if there is a GPU.")
@click.option(
    "--timeout",
    type=click.FloatRange(1, 86_400),
    metavar="SECONDS",
    help=f"The time that --check may take.  [default: {_SECONDS:.0f}]",
)
@_output.json_option
def command(check: bool, simulate: bool, timeout: float | None, as_json: bool) -> None:
    """Check the driver, the GPUs and CuPy, and say how to fix what is missing.

    The exit status is 1 if there is a problem, or if a check fails or does not finish.
    """
    from cupool import sim
    from cupool.cli import _probe
    from cupool.cli._doctor import terminal
    from cupool.cli._doctor.examine import examine

    if timeout is not None and not check:
        raise click.UsageError("--timeout needs --check")
    if simulate and not sim.enabled():
        _probe.start_simulator(devices=2)
    if check:
        _check(sim.enabled(), timeout, as_json)
        return
    report = examine()
    if as_json:
        _output.print_json(dataclasses.asdict(report))
    else:
        click.echo("\n".join(terminal.examination(report)))
    if report.problems:
        sys.exit(1)


def _check(simulate: bool, timeout: float | None, as_json: bool) -> None:
    from cupool.cli._doctor import terminal
    from cupool.cli._doctor.examine import examine
    from cupool.cli._doctor.outcome import Outcome
    from cupool.cli._doctor.supervise import run_checks
    from cupool.cli._doctor.verdict import judge

    seconds = timeout or (_SIMULATED_SECONDS if simulate else _SECONDS)
    with _output.progress() as progress:
        task = progress.add_task("Starting", total=None)

        def show(outcome: Outcome, done: int, total: int) -> None:
            progress.update(task, description=outcome.name, completed=done, total=total)

        results = run_checks(simulate, _SHARE_FOR_CHECKS * seconds, on_start=show)
    report = examine()  # only now, because a device in exclusive mode admits one process at a time
    verdict = judge(results, report.backend)
    if as_json:
        check = dataclasses.asdict(verdict) | dataclasses.asdict(results)
        _output.print_json(dataclasses.asdict(report) | {"check": check})
    else:
        click.echo("\n".join(terminal.full_report(report, results, verdict)))
    if report.problems or verdict.result != "passed":
        sys.exit(1)
