"""Traces and programs alike, reduced to the few figures that the overview shows."""

from dataclasses import dataclass

from cupool._util.text import printable
from cupool.cli._bench._run import Figures


@dataclass(frozen=True)
class Cost:
    """What one pool takes. A figure is None where it was not measured."""

    needed_bytes: int | None = None
    held_bytes: int | None = None
    seconds: float | None = None
    """In the driver on the simulator, and of the whole replay on a GPU."""
    problem: str | None = None


@dataclass(frozen=True)
class Row:
    name: str
    live_bytes: int
    pools: dict[str, Cost]
    """cupool comes last, after the pools that it is compared with."""


def in_order(pools: Figures) -> list[str]:
    """The results list cupool first."""
    ours, *others = pools
    return [*others, ours]


def of_trace(trace: Figures) -> Row:
    def cost(pool: Figures) -> Cost:
        if pool["problem"]:
            return Cost(problem=pool["problem"])
        clock = "seconds" if pool["driver_seconds"] is None else "driver_seconds"
        seconds = sum(each[clock] for each in pool["roomy"]["passes"])
        return Cost(pool["fit_bytes"], pool["all_passes_peak_bytes"], seconds)

    pools = {name: cost(trace["pools"][name]) for name in in_order(trace["pools"])}
    return Row(printable(trace["name"], 50), trace["peak_live_bytes"], pools)


def of_program(program: Figures) -> Row:
    def cost(pool: Figures) -> Cost:
        if pool["held_bytes"] is None:
            return Cost(problem=next(iter(pool["problems"]), "out of memory"))
        return Cost(pool["fit_bytes"], pool["held_bytes"], pool["driver_seconds"]["typical"])

    pools = {name: cost(program["pools"][name]) for name in in_order(program["pools"])}
    return Row(program["name"], program["live_bytes"], pools)
