"""What `cupool bench` prints by default: a short table, and its conclusion."""

from collections.abc import Iterator, Sequence

from cupool._util.text import printable
from cupool.cli._bench import _conclusion, _rows
from cupool.cli._bench._layout import Group, number, paragraph, table
from cupool.cli._bench._rows import Row
from cupool.cli._bench._run import Figures

_MIB, _GIB = 2**20, 2**30


def lines(result: Figures) -> Iterator[str]:
    """`result` is `Results.as_json()`."""
    yield from tables(result)
    yield ""
    yield from conclusion(result)


def tables(result: Figures) -> Iterator[str]:
    settings, simulated = result["settings"], result["simulated"]
    for corner, rows in _sections(result).items():
        yield from _table(corner, rows, "Driver time" if simulated else "Replay time")
        yield ""
    yield "Live: the most memory that the job's arrays take at one time."
    if settings["fit"]:
        yield "GPU needed: the smallest GPU on which the job runs to its end."
    repeated = result["traces"] and settings["passes"] > 1
    span = f" while a trace is replayed {settings['passes']} times" if repeated else ""
    yield f"Held: the most memory that the pool takes from a roomy GPU{span}."
    span = ", over all those replays" if repeated else ""
    if not simulated:
        yield f"Replay time: the time to allocate and free, with no kernels running{span}."
    elif settings["costs"] == "free":
        yield "Driver time: with --costs free, the driver's calls take no time in a trace."
    else:
        yield f"Driver time: the simulator's estimate of the time in the CUDA driver{span}."


def conclusion(result: Figures) -> list[str]:
    rows = [row for section in _sections(result).values() for row in section]
    timed = not result["simulated"] or result["settings"]["costs"] != "free"
    return paragraph(_conclusion.sentence(rows, result["simulated"], timed))


def _sections(result: Figures) -> dict[str, list[Row]]:
    traces, programs = list(map(_rows.of_trace, result["traces"])), list(map(_rows.of_program, result["programs"]))
    return {corner: rows for corner, rows in {"Trace": traces, "Program": programs}.items() if rows}


def unit_for(sizes: Sequence[int]) -> tuple[str, int]:
    """GiB, unless two decimals of that would say too little about one of these."""
    return ("GiB", _GIB) if min(sizes) >= _GIB / 10 else ("MiB", _MIB)


def _table(corner: str, rows: Sequence[Row], clock: str) -> Iterator[str]:
    word, unit = unit_for([row.live_bytes for row in rows])

    def by_pool(title: str, figure: str, unit: int) -> list[Group]:
        values = {pool: [getattr(row.pools[pool], figure) for row in rows] for pool in rows[0].pools}
        if all(value is None for column in values.values() for value in column):
            return []
        return [Group(title, {pool: [number(v, ",.2f", unit) for v in column] for pool, column in values.items()})]

    groups = [
        Group("Live,", {word: [number(row.live_bytes, ",.2f", unit) for row in rows]}),
        *by_pool(f"GPU needed, {word}", "needed_bytes", unit),
        *by_pool(f"Held, {word}", "held_bytes", unit),
        *by_pool(f"{clock}, s", "seconds", 1),
    ]
    yield from table(corner, [row.name for row in rows], groups)
    for row in rows:
        for pool, cost in row.pools.items():
            if cost.problem:
                yield from paragraph(f"{pool} has no figures for {row.name}: {printable(cost.problem)}")
