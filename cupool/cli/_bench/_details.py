"""What `cupool bench --details` prints: the overview, and the figures behind it."""

from collections.abc import Callable, Iterator, Sequence

from cupool._util.text import plural, printable
from cupool.cli._bench import _overview
from cupool.cli._bench._contenders import CUPOOL
from cupool.cli._bench._layout import MISSING, Group, number, paragraph, table
from cupool.cli._bench._machine import PROFILES
from cupool.cli._bench._measure import NEARLY_FULL
from cupool.cli._bench._rows import in_order
from cupool.cli._bench._run import Figures

_BOUNDS = {"fit_bytes": "the GPU needed", "held_bytes": "the memory held", "driver_seconds": "driver time"}
_RAN_OUT = "fails"


def lines(result: Figures) -> Iterator[str]:
    """`result` is `Results.as_json()`."""
    yield from paragraph(_setting(result))
    yield ""
    yield from _overview.tables(result)
    if result["traces"]:
        yield from _trace_lines(result)
    if result["programs"]:
        yield from program_lines(result["programs"])
    yield ""
    yield from _overview.conclusion(result)


def _setting(result: Figures) -> str:
    settings = result["settings"]
    options = "backend {backend}, slack {slack} and move budget {move_budget}".format(**settings)
    text = f"This is cupool {result['cupool']} with {options}"
    text += f", beside CuPy {result['cupy']}." if result["cupy"] else "."
    text += " It may move live memory." if settings["compact"] else ""
    if not result["simulated"]:
        return f"{text} The GPU is {result['device']}."
    text += " The figures come from the simulator, not from a GPU."
    if result["traces"]:
        text += f" In the traces, the driver's calls have the {settings['costs']} costs."
    if settings["busy"]:
        also = f", and after every {plural(settings['catch_up'], 'event')}" if settings["catch_up"] else ""
        text += f" The GPU finishes its work only when it is waited for{also}."
    return text


def _section(introduction: str, corner: str, jobs: Sequence[Figures], groups: Sequence[Group]) -> Iterator[str]:
    yield from ["", *paragraph(introduction), ""]
    yield from table(corner, [printable(job["name"], 50) for job in jobs], groups)


def _by_pool(title: str, jobs: Sequence[Figures], cell: Callable[[Figures], str]) -> Group:
    return Group(title, {pool: [cell(job["pools"][pool]) for job in jobs] for pool in in_order(jobs[0]["pools"])})


def _trace_lines(result: Figures) -> Iterator[str]:
    traces, passes = result["traces"], result["settings"]["passes"]

    def ratio(title: str, key: str) -> Group:
        return _by_pool(title, traces, lambda pool: number(pool[key], ".3f"))

    def count(title: str, key: str) -> Group:
        return Group("", {title: [f"{trace[key]:,}" for trace in traces]})

    def of_pass(title: str, device: str, index: int, key: str, style: str) -> Group:
        def cell(pool: Figures) -> str:
            if not pool[device]:
                return MISSING
            completed = pool[device]["passes"]
            return number(completed[index][key], style) if index < len(completed) else _RAN_OUT

        return _by_pool(f"{title}, pass {index + 1}", traces, cell)

    def first_and_last(title: str, device: str, key: str, style: str) -> list[Group]:
        return [of_pass(title, device, index, key, style) for index in sorted({0, passes - 1})]

    def driver_work(device: str) -> list[Group]:
        seconds = first_and_last("Seconds", device, "driver_seconds" if result["simulated"] else "seconds", ".3f")
        return [*first_and_last("Mappings", device, "mappings", ",.0f"), *seconds]

    yield from _section(
        "Memory, as a multiple of the live memory. A pass is one replay of the trace, and all passes use one pool.",
        "Trace",
        traces,
        [ratio("GPU needed", "fit"), ratio("Held, pass 1", "peak"), ratio("Held, any pass", "all_passes_peak")],
    )
    spent = "in the driver" if result["simulated"] else "on the replay"
    yield from _section(
        f"On a roomy GPU. A mapping is a driver call that gives memory an address, and the seconds are spent {spent}.",
        "Trace",
        traces,
        driver_work("roomy"),
    )
    yield from _section(
        f"The same on a GPU with only {NEARLY_FULL - 1:.0%} more than the live memory. "
        f'"{_RAN_OUT}" means that the pool runs out of memory.',
        "Trace",
        traces,
        driver_work("nearly_full"),
    )
    against_cupy = {
        title: [number(trace["pools"][CUPOOL][key], ".2f") for trace in traces]
        for title, key in {"pass 1": "cold_vs_cupy", "fastest later": "warm_vs_cupy"}.items()
    }
    yield from _section(
        "The size of each trace, how often the pool waits for the roomy GPU, and cupool's time for a pass as a "
        "multiple of the time on CuPy's pool. That time includes the driver, and none of the job's own work.",
        "Trace",
        traces,
        [
            count("Events", "events"),
            count("Streams", "streams"),
            of_pass("Waits", "roomy", 0, "waits", ",.0f"),
            Group("cupool's time ÷ CuPy's", against_cupy),
        ],
    )


def program_lines(programs: Sequence[Figures]) -> Iterator[str]:
    """Each program is its name, and the figures from `_compare.compare`."""
    word, unit = _overview.unit_for([program["live_bytes"] for program in programs])

    def bounded(title: str, key: str, unit: int) -> Group:
        def cell(pool: Figures) -> str:
            return number(pool[key]["typical"] if key == "driver_seconds" else pool[key], ",.2f", unit)

        bounds = [number(program["bounds"][key], ",.2f", unit) for program in programs]
        return Group(title, _by_pool(title, programs, cell).columns | {"bound": bounds})

    def with_costs(profile: str) -> Group:
        return _by_pool(f"{profile}, s", programs, lambda pool: number(pool["driver_seconds"][profile], ".2f"))

    yield from _section(
        "Each bound is the most that cupool allows itself, given the figure of CuPy's pool.",
        "Program",
        programs,
        [
            bounded(f"GPU needed, {word}", "fit_bytes", unit),
            bounded(f"Held, {word}", "held_bytes", unit),
            bounded("Driver time, s", "driver_seconds", 1),
        ],
    )
    for program in programs:
        for bound in program["broken"]:
            yield f"{program['name']} breaks the bound on {_BOUNDS[bound]}."
        for name, pool in program["pools"].items():
            yield from (f"{program['name']} on {name}, {printable(problem)}" for problem in pool["problems"])
    yield from _section(
        "Driver time on a faster driver, on a slower one, and on one whose calls block until the GPU is idle. "
        "The waits are those on the blocking driver.",
        "Program",
        programs,
        [
            *(with_costs(profile) for profile in PROFILES if profile != "typical"),
            _by_pool("Waits", programs, lambda pool: number(pool["waits"]["blocking"], ",.0f")),
            _by_pool("Mappings", programs, lambda pool: number(pool["mappings"], ",.0f")),
        ],
    )
