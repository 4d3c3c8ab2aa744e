"""`cupool doctor`"""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from cupool._util.sizes import format_bytes
from cupool.cli import _output

if TYPE_CHECKING:
    from cupool.cli._doctor.examine import Report


@click.command("doctor")
@_output.json_option
def command(as_json: bool) -> None:
    """Check the driver, the devices and CuPy, and say how to fix what is missing."""
    from cupool.cli._doctor.examine import examine

    report = examine()
    if as_json:
        _output.print_json(dataclasses.asdict(report))
        return
    for topic, finding in _facts(report):
        click.echo(f"{topic:<13}{finding}")
    for label, colour, advices in (("Problem", "red", report.problems), ("Note", "yellow", report.notes)):
        for advice in advices:
            click.echo(
                f"\n{click.style(f'{label}:', fg=colour, bold=True)} {advice.finding}\n  Remedy: {advice.remedy}"
            )
    if not report.problems:
        click.echo("\nNo problem found.")


def _facts(report: "Report") -> Iterator[tuple[str, str]]:
    where = " (checked on the simulator)" if report.simulated else ""
    yield "cupool", f"{report.cupool}, Python {report.python}, {report.platform}"
    yield "Driver", f"CUDA {report.driver_cuda}{where}" if report.driver_cuda else "none that works"
    for device in report.devices:
        peers = f", peers: {', '.join(map(str, device.peers)) or 'none'}" if len(report.devices) > 1 else ""
        vmm = "virtual memory" if device.vmm else "no virtual memory"
        yield f"Device {device.id}", f"{device.name}, {format_bytes(device.total_bytes)}, {vmm}{peers}"
    if not report.devices:
        yield "Devices", "none"
    yield "Backend", f"{report.backend}: {report.backend_reason}{where}" if report.backend else "none chosen"
    packages = f" ({', '.join(report.cupy_packages)})" if report.cupy_packages else ""
    yield "CuPy", f"{report.cupy} for CUDA {report.cupy_cuda}{packages}" if report.cupy else "none that works"
    yield "Hook route", f"{report.hook_route}: {report.hook_reason}{where}" if report.hook_route else "not checked"
    variables = " ".join(f"{name}={value!r}" for name, value in report.environment.items())
    yield "Environment", variables or "none of the variables that matter is set"
