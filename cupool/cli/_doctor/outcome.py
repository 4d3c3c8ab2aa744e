"""What a check of the GPU found. These pass from the process that runs the checks to the one that reports them."""

from dataclasses import dataclass, field
from enum import StrEnum


class Feature(StrEnum):
    """The part of cupool that rests on an assumption."""

    EVERYTHING = "everything"
    VMM = "vmm"
    MALLOC = "malloc"
    MANAGED = "managed"
    GRAPHS = "graphs"
    COMPACTION = "compaction"
    HOST = "host"
    SEVERAL_GPUS = "several GPUs"
    CALLBACKS = "callbacks"
    CONTEXTS = "contexts"
    RESET = "reset"
    NOTHING = "nothing"  # a measurement, or the wording of an error


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"  # this machine lacks what the check is about
    UNFINISHED = "unfinished"  # the check applies, and gave no answer


@dataclass(frozen=True)
class Cost:
    call: str
    idle_microseconds: float
    busy_microseconds: float
    """One call, while a kernel runs on another stream."""
    waited: bool
    """Whether that call lasted until the kernel ended."""


@dataclass
class Outcome:
    name: str
    claim: str
    feature: Feature
    status: Status = Status.UNFINISHED
    reason: str = ""
    seconds: float = 0.0
    calls: tuple[str, ...] = ()
    """The calls of the core that the check is about."""
    facts: dict[str, str] = field(default_factory=dict)
    """What was seen on the way, and is neither right nor wrong."""
    costs: list[Cost] = field(default_factory=list)
