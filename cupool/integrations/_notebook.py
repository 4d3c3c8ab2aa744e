"""`%load_ext cupool`: the `%cupool` and `%%cupool` magics, and a notice when a failed cell keeps its arrays."""

import ast
import gc
import sys
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import output_can_be_silenced
from IPython.display import display

from cupool._alloc.base import allocators
from cupool._alloc.installation import installation
from cupool._alloc.pool import DevicePool, MemoryPool
from cupool._diagnosis import call_sites
from cupool._diagnosis.holders import search
from cupool._diagnosis.holders.model import Cause
from cupool._diagnosis.holders.roots import OUTPUT_NAME, SAVED_TRACEBACK_NAMES
from cupool._diagnosis.snapshot import BlockList
from cupool._util.errors import CupoolError
from cupool._util.sizes import format_bytes
from cupool.integrations._install import install
from cupool.integrations._peaks import peak_lines
from cupool.trace import Peaks, Recording

_WORTH_A_NOTICE = 64 << 20  # bytes
_loaded: list["_Extension"] = []


def load(shell: Any) -> None:
    """A pool that is installed already stays, with its options."""
    if _loaded:
        return
    if installation.pool is None:
        try:
            install()
        except CupoolError as error:
            raise UsageError(str(error)) from None
    extension = _Extension(shell)
    call_sites.keep()
    shell.register_magic_function(extension.magic, "line_cell", "cupool")
    shell.events.register("post_run_cell", extension.after_cell)
    _loaded.append(extension)


def unload(shell: Any) -> None:
    """The pool stays installed."""
    if not _loaded:
        return
    shell.events.unregister("post_run_cell", _loaded.pop().after_cell)
    for magics in shell.magics_manager.magics.values():
        magics.pop("cupool", None)
    call_sites.release()


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell

    @output_can_be_silenced
    def magic(self, line: str, cell: str | None = None) -> Any:
        """Show, free or move GPU memory.

        %cupool                  What is held now, and by which variables.
        %%cupool                 Run the cell, then show its peak and the lines that held it.
        %cupool release          Drop the last error's traceback, and so the arrays of the functions in it.
        %cupool release out      Also drop the results that cells have shown: Out, _ and the like.
        %cupool offload [x, y]   Move everything, or the arrays in x and y, to host memory. They stay usable.
        %cupool restore [x, y]   Bring them back to the GPU.
        """
        words = line.partition("#")[0].split()
        if cell is not None:
            if words:
                raise UsageError("%%cupool takes no arguments")
            return self._measure(cell)
        match words:
            case []:
                _show()
            case ["release"] | ["release", "out"]:
                self._release(outputs="out" in words)
            case ["offload" | "restore" as command, *_]:
                self._move(command, line.strip().removeprefix(command).strip() if words[1:] else "")
            case _:
                raise UsageError(
                    f"%cupool takes nothing, `release`, `release out`, `offload` or `restore`, not {line.strip()!r}"
                )
        return None

    def _measure(self, cell: str) -> Any:
        _pool()
        everything = Recording(peaks=True)
        own = Recording(peaks=True, count_earlier=False)
        try:
            return self._run(cell)
        finally:
            own.stop()
            everything.stop()
            if everything.peaks and own.peaks:
                print(_cell_report(everything.peaks, own.peaks))

    def _run(self, cell: str) -> Any:
        """Returns the value of a final expression. The shell's `run_cell` would hide an error from "Run All"."""
        shell = self._shell
        # The magic's own line and the blank lines that IPython drops come back, so that the numbers are the cell's.
        blank_lines = cell[: len(cell) - len(cell.lstrip())].count("\n")
        source = "\n" * (1 + blank_lines) + shell.transform_cell(cell)
        number = len(shell.history_manager.input_hist_raw) - 1
        file = shell.compile.cache(source, number, raw_code=f"%%cupool\n{cell}")
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(shell.compile(tree, file, "exec"), shell.user_global_ns, shell.user_ns)
        if last is None:
            return None
        return eval(shell.compile(ast.Expression(last.value), file, "eval"), shell.user_global_ns, shell.user_ns)

    def _move(self, command: str, expressions: str) -> None:
        """`command` is the name of the pool's method."""
        before = _host_bytes()
        try:
            if expressions:
                getattr(_pool(), command)(*self._arrays_in(expressions))
            else:
                for device in _devices():
                    getattr(device, command)()
        except CupoolError as error:
            raise UsageError(str(error)) from None
        after = _host_bytes()
        on_device = sum(device.total_bytes() for device in _devices())
        print(
            f"cupool: moved {format_bytes(abs(after - before))}. The pool now has {format_bytes(on_device)} on the "
            f"GPU and {format_bytes(after)} in host memory."
        )

    def _arrays_in(self, expressions: str) -> list[object]:
        """Plain names may be separated by spaces alone."""
        names = expressions.partition("#")[0].split()
        if all(name.isidentifier() for name in names):
            expressions = ", ".join(names)
        try:
            things = self._shell.ev(f"[{expressions}\n]")
        except (NameError, SyntaxError) as error:
            raise UsageError(f"cannot evaluate {expressions!r}: {error}") from None
        arrays = search.arrays_in(things, _live_blocks())
        if not arrays:
            raise UsageError(f"found no array from cupool's memory in {expressions!r}")
        return arrays

    def _release(self, outputs: bool) -> None:
        before = _live_bytes()
        if outputs:
            self._drop_outputs()
        for name in (*SAVED_TRACEBACK_NAMES, "last_type"):
            vars(sys).pop(name, None)
        self._shell.InteractiveTB.tb = None
        self._shell.last_execution_result = None
        gc.collect()  # a traceback's frames refer to each other
        for device in _devices():
            device.free_all_blocks()
        after = _live_bytes()
        print(f"cupool: released {format_bytes(before - after)}, and {format_bytes(after)} is still live.")

    def _drop_outputs(self) -> None:
        """IPython's own `%reset out` leaves the results in `user_ns_hidden`, and so frees nothing."""
        shell = self._shell
        shell.history_manager.output_hist.clear()
        shell.displayhook._ = shell.displayhook.__ = shell.displayhook.___ = ""
        for name in list(filter(OUTPUT_NAME.fullmatch, shell.user_ns_hidden)):
            result = shell.user_ns_hidden.pop(name)
            if name in shell.user_ns and shell.user_ns[name] is result:  # or else the user has assigned to it since
                del shell.user_ns[name]

    def after_cell(self, result: Any) -> None:
        """Say what only the failed cell's traceback keeps alive, if memory ran out or that is a lot."""
        error = getattr(result, "error_in_exec", None)
        if error is None or isinstance(error, UsageError):
            return
        sizes = _live_blocks()
        least = 1 if isinstance(error, MemoryError) else _WORTH_A_NOTICE
        # The glance spares a typing mistake the wait for a whole search.
        if least > 1 and sum(sizes[address] for address in search.in_saved_traceback(sizes)) < least:
            return
        kept = sum(holder.bytes for holder in search.find(sizes).found if holder.cause == Cause.SAVED_TRACEBACK)
        if kept >= least:
            print(
                f"cupool: IPython has saved this traceback for %debug, and it keeps {format_bytes(kept)} of GPU memory "
                "alive. To free that, run: %cupool release",
                file=sys.stderr,
            )


def _pool() -> MemoryPool:
    pool = installation.pool
    if pool is None:
        raise UsageError("cupool is no longer installed: call cupool.install()")
    return pool


def _devices() -> list[DevicePool]:
    """Those in use, of every pool: arrays stay in their own after a second `cupool.install`."""
    pools = [pool for pool in allocators() if isinstance(pool, MemoryPool)]
    return [pool.device(device) for pool in pools for device in pool._handles()]


def _live_bytes() -> int:
    return sum(device.used_bytes() for device in _devices())


def _host_bytes() -> int:
    return sum(device.stats().host_bytes for device in _devices())


def _live_blocks() -> dict[int, int]:
    """The bytes at each address."""
    return {address: size for device in _devices() for address, size in BlockList(device).sizes().items()}


def _show() -> None:
    busy = [device for device in _devices() if device.used_bytes()]
    for snapshot in [device.snapshot() for device in busy] or [_pool().snapshot()]:
        display(snapshot)  # type: ignore[no-untyped-call]


def _cell_report(everything: Peaks, own: Peaks) -> str:
    headline = (
        f"cupool: peak {format_bytes(everything.live_bytes)} live "
        f"({format_bytes(everything.start_bytes)} before the cell, {format_bytes(everything.end_bytes)} after it)."
    )
    if not own.live_bytes:
        return f"{headline} The cell allocated nothing."
    return "\n".join(
        [
            f"{headline} The cell's own arrays peaked at {format_bytes(own.live_bytes)}, from these lines:",
            *peak_lines(own),
        ]
    )
