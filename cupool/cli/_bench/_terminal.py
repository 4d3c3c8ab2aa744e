"""The benchmark's figures as text."""

import textwrap
from collections.abc import Iterator

from cupool._util.sizes import format_bytes
from cupool._util.text import plural, printable
from cupool.cli._bench._contenders import CUPY
from cupool.cli._bench._run import SECONDS_PER_MAPPING, Figures

_WIDTH = 100


def report_lines(result: Figures) -> Iterator[str]:
    """`result` is `Results.as_json()`."""
    passes, summary = result["settings"]["passes"], result["summary"]
    yield from textwrap.wrap(_heading(result), _WIDTH)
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
        costs = ", ".join(f"{name} {row['estimated_mapping_seconds']:.2f} s" for name, row in summary.items())
        each = f"{SECONDS_PER_MAPPING * 1e6:.0f} µs"
        yield from textwrap.wrap(f"Estimate, not measured: at {each} a mapping, the cold passes add {costs}.", _WIDTH)


def _heading(result: Figures) -> str:
    settings = result["settings"]
    pools = f"cupool {result['cupool']} (backend {settings['backend']}, slack {settings['slack']})"
    pools += f", CuPy {result['cupy']}" if result["cupy"] else ""
    if not result["simulated"]:
        return f"On {result['device']}: {pools}."
    state = "busy" if settings["busy"] else "idle"
    state += f", catching up every {plural(settings['catch_up'], 'event')}" if settings["catch_up"] else ""
    return (
        f"On the simulator, not a GPU: {pools}. The simulated GPU is {state}. "
        "Times are CPU times, and leave out what a real driver's calls cost."
    )


def _cells(name: str, row: Figures) -> list[str]:
    def cell(key: str, style: str, scale: int = 1) -> str:
        value = row[key]
        if name == CUPY and key.endswith("_vs_cupy"):
            return ""
        return "-" if value is None else value if isinstance(value, str) else format(value * scale, style)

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
