"""Records a program's dry run as a trace, with its streams and its synchronisation.

bench/traces/programs/README.md describes the format.
"""

import argparse
import ctypes
import functools
import gzip
import runpy
import sys
import threading
from pathlib import Path

import cupy

import cupool
from cupool import sim
from cupool.sim import _control, _cupy_runtime, _dry

# For each of the runtime's calls that may order work: how many arguments it has, and what it does if it succeeds.
CALLS = {
    "cudaDeviceSynchronize": (0, lambda: ("device", None, None)),
    "cudaStreamSynchronize": (1, lambda stream: ("stream", None, stream)),
    "cudaEventSynchronize": (1, lambda event: ("event", event, None)),
    "cudaEventRecord": (2, lambda event, stream: ("record", event, stream)),
    "cudaStreamWaitEvent": (3, lambda stream, event, flags: ("wait", event, stream)),
    "cudaMemcpy": (4, lambda *_: ("copy", None, 0)),
    "cudaMemcpyAsync": (5, lambda *arguments: ("copy", None, arguments[-1])),
}


class Log:
    def __init__(self):
        self.entries = []  # (thread, action, block's address or event, size, stream)
        self._pool = cupool.MemoryPool()
        self._blocks = {}
        self._callbacks = []

    def add(self, action, subject, size, stream):
        self.entries.append((threading.get_ident(), action, subject, size, stream))

    def allocate(self, size, device):
        block = self._pool.malloc(size)
        self._blocks[block.ptr] = block, size
        self.add("allocate", block.ptr, size, cupy.cuda.get_current_stream().ptr)
        return block.ptr

    def free(self, address, device):
        self.add("free", address, self._blocks[address][1], cupy.cuda.get_current_stream().ptr)
        del self._blocks[address]

    def cusim_runtime_function(self, name, major):
        """With `cusim_redirect`, this stands in for the simulator's library while the runtime is redirected."""
        function = _control._driver().cusim_runtime_function(name, major)
        if not function or name.decode() not in CALLS:
            return function
        count, meaning = CALLS[name.decode()]
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * count)
        self._callbacks.append(signature(functools.partial(self._call, signature(function), meaning)))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    def cusim_redirect(self, *arguments):
        return _control._driver().cusim_redirect(*arguments)

    def _call(self, function, meaning, *arguments):
        waits = sim.waits()
        status = function(*arguments)
        action, event, stream = meaning(*arguments)
        if status == 0 and (action != "copy" or sim.waits() > waits):
            self.add("stream" if action == "copy" else action, event, 0, stream)
        return status


def without_unused_records(entries):
    """CuPy records an event after every upload, and only ever polls it."""
    awaited, kept = set(), []
    for entry in reversed(entries):
        _, action, event, _, _ = entry
        if action in ("wait", "event"):
            awaited.add(event)
        if action != "record" or event in awaited:
            kept.append(entry)
        if action == "record":
            awaited.discard(event)
    return kept[::-1]


def rows(entries):
    """Threads, streams and events are numbered in order of first use, and the time is the number of the row."""
    threads, streams, events, since = {}, {0: 0}, {}, []
    yield "Thread,Time,Action,Pointer,Size,Stream,Sync"
    number = 0
    for thread, action, subject, size, stream in without_unused_records(entries):
        label = None if stream is None else hex(streams.setdefault(stream, 16 * len(streams)))
        if action in ("allocate", "free"):
            thread = threads.setdefault(thread, len(threads) + 1)
            yield f"{thread},00:00:{number / 1e6:09.6f},{action},{subject:#x},{size},{label},{' '.join(since)}"
            number, since = number + 1, []
            continue
        event = None if subject is None else str(events.setdefault(subject, len(events)))
        word = ":".join(filter(None, [action, event, label]))
        if since[-1:] != [word]:
            since.append(word)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", type=Path)
    parser.add_argument("trace", type=Path, help="the .csv.gz to write")
    arguments = parser.parse_args()

    sim.enable(capacity="1TiB", data=False, streams="eager")
    _dry.attach()
    log = Log()
    _cupy_runtime.redirect(log, cupy)
    cupy.cuda.set_allocator(cupy.cuda.PythonFunctionAllocator(log.allocate, log.free).malloc)
    sys.argv = [str(arguments.program)]
    variables = runpy.run_path(str(arguments.program), run_name="__main__")
    text = "".join(f"{row}\n" for row in rows(list(log.entries)))
    arguments.trace.write_bytes(gzip.compress(text.encode(), mtime=0))
    variables.clear()
    cupy.fft.config.get_plan_cache().clear()
