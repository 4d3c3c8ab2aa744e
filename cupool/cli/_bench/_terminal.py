"""The benchmark's figures as text."""

import textwrap
from collections.abc import Iterator

from cupool._util.sizes import format_bytes
from cupool._util.text import plural, printable
from cupool.cli._bench._contenders import CUPOOL, CUPY
from cupool.cli._bench._machine import PROFILES
from cupool.cli._bench._run import Figures

_WIDTH = 100
_BOUNDS = {"fit_bytes": "fit", "held_bytes": "held", "driver_seconds": "time"}


def report_lines(result: Figures) -> Iterator[str]:
    """`result` is `Results.as_json()`."""
    yield from textwrap.wrap(_heading(result), _WIDTH)
    if result["traces"]:
        yield from _trace_lines(result)
    if result["programs"]:
        yield from program_lines(result["programs"])


def program_lines(programs: list[Figures]) -> Iterator[str]:
    """Each program is its name, and the figures from `_compare.compare`."""
    yield ""
    rows: list[str | list[str]] = [["", "fit", "held", "mappings", *(f"{costs} s" for costs in PROFILES), "waits", ""]]
    for program in programs:
        live, bounds = program["live_bytes"], program["bounds"]
        rows.append(f"{program['name']}: {format_bytes(live)} live")
        rows += [[*_program_cells(name, row, live), ""] for name, row in program["pools"].items()]
        broken = ", ".join(_BOUNDS[name] for name in program["broken"])
        bound = bounds | {"mappings": "", "waits": {"blocking": ""}}
        bound["driver_seconds"] = dict.fromkeys(PROFILES, "") | {"typical": bounds["driver_seconds"]}
        rows.append([*_program_cells("bound", bound, live), f"broken: {broken}" if broken else ""])
        rows += [f"  {name}, {problem}" for name, row in program["pools"].items() for problem in row["problems"]]
    yield from _aligned(rows)
    yield ""
    yield "fit: the smallest device that will do ÷ the most bytes live. held: the most held on 80 GiB ÷ the same."
    yield "s: the modelled time in the driver, by profile. waits: for the GPU, under the blocking profile."
    yield f"bound: the most that {CUPOOL} allows itself, given {CUPY}'s figures."


def _program_cells(name: str, row: Figures, live: int) -> list[str]:
    return [
        f"  {name}",
        *(_number(row[key], ".3f", 1 / live) for key in ("fit_bytes", "held_bytes")),
        _number(row["mappings"], ",.0f"),
        *(_number(row["driver_seconds"][costs], ".3f") for costs in PROFILES),
        _number(row["waits"]["blocking"], ",.0f"),
    ]


def _number(value: float | str | None, style: str, scale: float = 1) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else format(value * scale, style)


def _trace_lines(result: Figures) -> Iterator[str]:
    passes, summary = result["settings"]["passes"], result["summary"]
    yield ""
    titles = ["", "peak", "fit", "mappings", "waits", "cold ms", "×CuPy", "warm ms", "×CuPy", "peak*", "maps*"]
    rows: list[str | list[str]] = [titles]
    for trace in result["traces"]:
        facts = f"{format_bytes(trace['peak_live_bytes'])} live, {plural(trace['events'], 'event')}"
        streams = f", {trace['streams']} streams" if trace["streams"] > 1 else ""
        rows.append(f"{printable(trace['name'], 50)}: {facts}{streams}")
        rows += [
            f"  {name}: {printable(row['problem'])}" if row["problem"] else _cells(name, row)
            for name, row in trace["pools"].items()
        ]
    if len(result["traces"]) > 1 and summary:
        count = plural(next(iter(summary.values()))["traces"], "trace")
        rows += ["", f"Over {count}: ratios are geometric means, and the rest are totals"]
        rows += [_cells(name, row) for name, row in summary.items()]
        rows.append("The worst trace")
        for name, row in summary.items():
            worst = {key.removeprefix("worst_"): value for key, value in row.items() if key.startswith("worst_")}
            rows.append(_cells(name, dict.fromkeys(row, "") | worst))
    yield from _aligned(rows)
    yield ""
    yield "peak: the most bytes held ÷ the most bytes live. fit: the smallest device that will do ÷ the same."
    yield "cold: the first pass on a new pool. warm: the fastest later one. ×CuPy: time ÷ CuPy's time."
    yield f"peak*: over {'the one pass' if passes == 1 else f'all {passes} passes'}. maps*: mappings in the last pass."
    if result["simulated"] and summary:
        costs = ", ".join(f"{name} {row['driver_seconds']:.2f} s" for name, row in summary.items())
        yield from textwrap.wrap(f"Estimate, not measured: of the cold passes, driver calls take {costs}.", _WIDTH)


def _heading(result: Figures) -> str:
    settings = result["settings"]
    options = "backend {backend}, slack {slack}, move budget {move_budget}".format(**settings)
    pools = f"cupool {result['cupool']} ({options}, {'with' if settings['compact'] else 'no'} compaction)"
    pools += f", CuPy {result['cupy']}" if result["cupy"] else ""
    if not result["simulated"]:
        return f"On {result['device']}: {pools}."
    state = "busy" if settings["busy"] else "idle"
    state += f", catching up every {plural(settings['catch_up'], 'event')}" if settings["catch_up"] else ""
    if not result["traces"]:
        return f"On the simulator, not a GPU: {pools}."
    costs = f"plus the cost of driver calls by the {settings['costs']} profile"
    if settings["costs"] == "free":
        costs = "and leave out what a real driver's calls cost"
    return f"On the simulator, not a GPU: {pools}. The simulated GPU is {state}. Times are CPU times, {costs}."


def _cells(name: str, row: Figures) -> list[str]:
    def cell(key: str, style: str, scale: int = 1) -> str:
        if name == CUPY and key.endswith("_vs_cupy"):
            return ""
        return _number(row[key], style, scale)

    return [
        f"  {name}",
        *(cell(key, ".3f") for key in ("peak", "fit")),
        *(cell(key, ",") for key in ("mappings", "waits")),
        cell("cold_seconds", ",.1f", 1000),
        cell("cold_vs_cupy", ".2f"),
        cell("warm_seconds", ",.1f", 1000),
        cell("warm_vs_cupy", ".2f"),
        cell("all_passes_peak", ".3f"),
        cell("last_pass_mappings", ","),
    ]


def _aligned(rows: list[str | list[str]]) -> Iterator[str]:
    """A string is a line of its own, which takes no part in the columns."""
    widths = [max(map(len, column)) for column in zip(*(row for row in rows if isinstance(row, list)), strict=True)]
    for row in rows:
        if isinstance(row, str):
            yield row
        else:
            yield "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
