"""The process that runs the checks. It sends the list of them, and then each one's outcome; or why it cannot start."""

import json
import os
import sys
from multiprocessing.connection import Connection

from cupool import sim
from cupool._cupy import binding
from cupool._native import check, lib
from cupool._util.errors import DriverError


def main() -> None:
    orders = json.loads(sys.argv[-1])
    parent = Connection(orders["pipe"], readable=False)
    try:
        _start(orders["simulate"])
    except Exception as error:
        parent.send(" ".join(str(error).split()) or type(error).__name__)
        return
    _run_checks(orders["names"], parent)
    os._exit(0)  # after a fault or a reset, CuPy's destructors would crash


def start_simulator() -> None:
    """With kernels that compute, if there is a C++ compiler. Otherwise the checks that need them are skipped."""
    try:
        sim.enable(devices=2, kernels=True)
    except DriverError:
        sim.enable(devices=2)


def _start(simulate: bool) -> None:
    if simulate and not sim.enabled():
        start_simulator()
    check(lib.cp_driver_start())
    binding.module().cuda.Device(0).use()
    from cupool.cli._doctor.checks import kernels

    if not kernels.warm_up() and not simulate:
        raise RuntimeError("a kernel that adds 1 to a word of plain memory gave a wrong result")


def _run_checks(names: list[str] | None, parent: Connection) -> None:
    from cupool.cli._doctor.checks import driver
    from cupool.cli._doctor.checks.catalogue import CHECKS

    chosen = [CHECKS[name] for name in names or CHECKS]
    parent.send([each.blank_outcome() for each in chosen])
    for each in chosen:
        outcome = each.run()
        # A fault on the GPU ruins its process, so the checks that follow need a new one.
        ruined = each.resets_context or driver.attempt("cuCtxSynchronize") != 0
        parent.send((outcome, ruined))
        if ruined:
            return
