"""Scratch memory for operators that own none."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, Protocol, get_args

import numpy as np

from cupool.plan._blob_pool import TIMEOUT, PoolSet
from cupool.plan._buffers import Buffer, Name, valid_alignment, valid_name, whole_number
from cupool.plan._errors import BadBufferError, OutgrownError, StateError, UnknownBufferError
from cupool.plan._memory import Array, NamedMemory, address_of, allocate_blobs
from cupool.plan._plan import Blob, Plan
from cupool.plan._search import plan_offsets, valid_seconds

SlotKind = Literal["temporary", "persistent", "prepare"]


@dataclass(frozen=True, slots=True)
class Slot:
    """Scratch memory that an operator needs.

    A temporary slot lasts for one run. A persistent one keeps its contents from `prepare` through all runs. A prepare
    slot exists only during `prepare`.
    """

    name: Name
    size: int
    alignment: int = 64
    kind: SlotKind = "temporary"

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", valid_name(self.name))
        object.__setattr__(self, "size", whole_number(self.size, f"the size of slot {self.name!r}"))
        object.__setattr__(self, "alignment", valid_alignment(self.alignment, f"the alignment of slot {self.name!r}"))
        if self.kind not in get_args(SlotKind):
            raise BadBufferError(f"kind must be 'temporary', 'persistent' or 'prepare', not {self.kind!r}")

    def merge(self, other: "Slot") -> "Slot":
        """A slot of this name and kind that is large and aligned enough for both."""
        if other.name != self.name:
            raise BadBufferError(f"slots {self.name!r} and {other.name!r} cannot be merged: their names differ")
        return replace(self, size=max(self.size, other.size), alignment=math.lcm(self.alignment, other.alignment))


def _by_name(slots: Iterable[Slot]) -> dict[Name, Slot]:
    named: dict[Name, Slot] = {}
    for slot in slots:
        if not isinstance(slot, Slot):
            raise TypeError(f"expected a Slot, not {slot!r}")
        if slot.name in named:
            raise BadBufferError(f"the slot {slot.name!r} is declared twice")
        named[slot.name] = slot
    return named


class Scratch(NamedMemory):
    """The memory of an operator's slots. A `Workspace` makes it, or the caller does from contiguous arrays."""

    def __init__(self, slots: Iterable[Slot], arrays: Mapping[Name, Array]) -> None:
        named = _by_name(slots)
        self._bytes: dict[Name, Array] = {}
        self._ended = False
        for name, array in arrays.items():
            slot = named.get(name)
            if slot is None:
                raise UnknownBufferError(f"the operator has no slot named {name!r}")
            if array.nbytes < slot.size:
                raise OutgrownError(f"slot {name!r} needs {slot.size:,} bytes, and its array has {array.nbytes:,}")
            if not array.flags.c_contiguous or (slot.size and address_of(array) % slot.alignment):
                raise BadBufferError(f"slot {name!r} needs a contiguous array aligned to {slot.alignment} bytes")
            self._bytes[name] = array.reshape(-1).view(np.uint8)[: slot.size]
        spans = [(address_of(raw), raw.size, name) for name, raw in self._bytes.items() if raw.size]
        for (start, size, first), (following, _, second) in pairwise(sorted(spans, key=lambda span: span[0])):
            if start + size > following:
                raise BadBufferError(f"the arrays of slots {first!r} and {second!r} overlap")

    def _names(self) -> Mapping[Name, object]:
        return self._bytes

    def __getitem__(self, name: Name) -> Array:
        if self._ended:
            raise StateError("the scratch memory was for one call, which has ended")
        if name not in self._bytes:
            raise UnknownBufferError(f"slot {name!r} is not supplied here; these are: {list(self._bytes)}")
        return self._bytes[name]


class Operator(Protocol):
    """Declares its slots and keeps no memory. It may also have `prepare(scratch, ...)`, to fill persistent slots."""

    @property
    def slots(self) -> Sequence[Slot]: ...

    def run(self, scratch: Scratch, /, *args: Any, **kwargs: Any) -> Any: ...


@dataclass
class _Member:
    operator: Any
    slots: tuple[Slot, ...]
    temporaries: dict[Name, int]  # each one's name in the plan
    persistent: dict[Name, Array]
    ready: bool


def _call(method: Any, arrays: dict[Name, Array], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    scratch = Scratch((), {})
    scratch._bytes = arrays
    try:
        return method(scratch, *args, **kwargs)
    finally:
        scratch._ended = True
        arrays.clear()


class Workspace:
    """Supplies the slots of a group of operators, which run one after another and so share their temporaries.

    Args:
        count: How many threads or streams may run at once. Each has its own temporaries; persistent slots are shared.
        timeout: How many seconds a call waits for its turn, or None for ever.
        source: None for CuPy's current allocator, a `MemoryPool`, or `cupool.host_pool()` for NumPy arrays.
    """

    def __init__(
        self, *operators: Operator, count: int = 1, timeout: float | None = TIMEOUT, source: Any = None
    ) -> None:
        self._timeout = None if timeout is None else valid_seconds(timeout, "timeout")
        self._members: dict[int, _Member] = {}
        buffers: list[Buffer] = []
        for step, operator in enumerate(operators):
            if id(operator) in self._members:
                raise BadBufferError(f"{operator!r} is in the workspace twice")
            slots = tuple(_by_name(operator.slots).values())
            member = self._members[id(operator)] = _Member(operator, slots, {}, {}, not hasattr(operator, "prepare"))
            for slot in slots:
                if slot.kind == "temporary":
                    member.temporaries[slot.name] = len(buffers)
                    buffers.append(Buffer(len(buffers), step, step + 1, slot.size, slot.alignment))
        self._plan = plan_offsets(buffers, time_limit=0.1)
        self._pools = PoolSet(self._plan, count=count, source=source)
        for member in self._members.values():
            member.persistent = self._allocate(member, "persistent")

    @property
    def plan(self) -> Plan:
        """Of the temporaries."""
        return self._plan

    @property
    def total_bytes(self) -> int:
        persistent = sum(array.size for member in self._members.values() for array in member.persistent.values())
        return self._pools.total_bytes + int(persistent)

    def prepare(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        """Call `operator.prepare(scratch, ...)` with its persistent and prepare slots, after all earlier runs."""
        member = self._member(operator)
        if not hasattr(operator, "prepare"):
            return None
        arrays = member.persistent | self._allocate(member, "prepare")
        with self._pools._exclusive(self._timeout):
            member.ready = False
            result = _call(member.operator.prepare, arrays, args, kwargs)
            member.ready = True
        return result

    def run(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        """Call `operator.run(scratch, ...)` with its temporary and persistent slots. Nothing is allocated."""
        member = self._member(operator)
        with self._pools.acquire(timeout=self._timeout) as binding:
            if not member.ready:
                raise StateError(f"{operator!r} has not been prepared: call prepare() first")
            temporaries = {name: binding[number] for name, number in member.temporaries.items()}
            return _call(operator.run, member.persistent | temporaries, args, kwargs)

    def _member(self, operator: Operator) -> _Member:
        member = self._members.get(id(operator))
        if member is None:
            raise UnknownBufferError(f"{operator!r} is not one of the workspace's operators")
        if tuple(operator.slots) != member.slots:
            raise OutgrownError(f"the slots of {operator!r} have changed since the workspace was made")
        return member

    def _allocate(self, member: _Member, kind: SlotKind) -> dict[Name, Array]:
        slots = [slot for slot in member.slots if slot.kind == kind]
        blobs = [Blob(slot.size, slot.alignment) for slot in slots]
        handovers = [pool._handover for pool in list(self._pools._pools)]
        blocks = allocate_blobs(self._pools._template._source, blobs, *handovers)
        return {slot.name: block.view(0, slot.size) for slot, block in zip(slots, blocks, strict=True)}
