"""A trace as a PyTorch memory snapshot, for https://pytorch.org/memory_viz and `torch.cuda._memory_viz`.

The viewer needs every block to lie in a segment. A trace does not say how the allocator laid blocks out, so each
block gets a segment of its own, and the viewer's segment plots repeat its block plots.
"""

import functools
import pickle
from typing import Any

from cupool._util.sites import split_site
from cupool.trace._readers._log import ALLOCATE, EARLIER, FAILURE, FREE, Events, Log
from cupool.trace._stacks import BEFORE

MAX_EXPORTED_EVENTS = 1_000_000
_ALIGNMENT = 256
_SMALL = 1 << 20
_MADE_UP_ADDRESSES = 1 << 40

_Entry = dict[str, Any]


class Export:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._batches: list[Events] = []
        self._count = 0
        self._next_address = _MADE_UP_ADDRESSES

    def add(self, events: Events) -> None:
        self._count += len(events)
        if self._count > MAX_EXPORTED_EVENTS:
            raise self._log.source.error(
                f"a PyTorch snapshot is limited to {MAX_EXPORTED_EVENTS:,} events, as its viewer loads them all; "
                "use --html, or record a shorter part of the job"
            )
        self._batches.append(events.copy())

    def dumps(self) -> bytes:
        stacks = self._log.stacks
        shared_frame = functools.cache(_frame)  # the pickle then stores each frame once
        frames = {
            stack: [shared_frame(name) for name in reversed(stacks.frames(stack))] if stack > BEFORE else []
            for stack in stacks.sites
        }
        streams = list(self._log.streams)
        # Some traces number their blocks in place of addresses, and the viewer would draw those on top of each other.
        real = not any((events["pointer"] % _ALIGNMENT).any() for events in self._batches)
        traces: list[list[_Entry]] = [[]]
        live: dict[int, tuple[int, _Entry]] = {}
        for events in self._batches:
            for pointer, size, block, time, stack, stream, _, device, kind, _ in events.tolist():
                traces += [[] for _ in range(len(traces), device + 1)]
                entry = {"size": size, "stream": streams[stream], "frames": frames[stack]}
                if self._log.timed:
                    entry["time_us"] = round(time * 1e6)
                if kind == FAILURE:
                    traces[device].append({"action": "oom", "device_free": 0, **entry})
                    continue
                if kind == FREE:
                    entry["addr"] = live.pop(block)[1]["addr"]
                else:
                    entry["addr"] = pointer if real else self._make_up_address(size)
                if kind in (ALLOCATE, EARLIER):
                    live[block] = device, entry
                    actions = ["segment_alloc", "alloc"] if kind == ALLOCATE else []
                else:
                    actions = ["free_requested", "free_completed", "segment_free"]
                traces[device] += [{"action": action, **entry} for action in actions]
        segments = sorted((_segment(*each) for each in live.values()), key=lambda segment: segment["address"])
        # The viewer's own unpickler reads protocol 4.
        return pickle.dumps({"segments": segments, "device_traces": traces, "external_annotations": []}, protocol=4)

    def _make_up_address(self, size: int) -> int:
        address = self._next_address
        self._next_address += -(-size // _ALIGNMENT) * _ALIGNMENT
        return address


def _frame(name: str) -> _Entry:
    filename, line, function = split_site(name)
    if not function:  # as PyTorch writes a C++ frame
        return {"filename": "??", "line": 0, "name": name}
    return {"filename": filename, "line": line, "name": function}


def _segment(device: int, entry: _Entry) -> _Entry:
    address, size, frames = entry["addr"], entry["size"], entry["frames"]
    block = {"address": address, "size": size, "requested_size": size, "state": "active_allocated", "frames": frames}
    return {
        "device": device,
        "address": address,
        "stream": entry["stream"],
        "segment_type": "small" if size <= _SMALL else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "frames": frames,
        "blocks": [block],
        **dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size),
    }
