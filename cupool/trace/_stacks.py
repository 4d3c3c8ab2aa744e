"""The stacks of a trace that is being read. They form a tree: each is one frame, and the stack that called it."""

import re
import sysconfig
from collections.abc import Sequence

from cupool._util.sites import UNKNOWN_SITE
from cupool.trace._format import EARLIER_SITE, MAX_DEPTH, OUTER_FRAMES

ROOT = -1
"""The caller of an outermost frame."""
UNKNOWN, BEFORE, CUT_SHORT = 0, 1, 2
"""Stacks that every trace has: none, that of a block older than the recording, and the callers that a file lacks."""

_LIBRARIES = ("site-packages", "dist-packages", "/lib/python3", "<frozen ", sysconfig.get_path("stdlib"))
_GENERATED = re.compile(
    r"""
    [/\\]torchinductor_ | [/\\]torch_compile_(?:cache|debug)[/\\]  # Inductor's folders
    | [/\\](\w\w)[/\\]c\1[a-z2-7]{40,}\.(?:debug[/\\]\w+\.)?py:  # and its files, named by a hash, in any folder
    | (?:^|[/\\])(?:fx_generated_|__autograph_generated_file|_remote_module_\w*scriptable)[\w.]*:
    | ^<(?:eval_with_key|compiled_autograd)  # graphs of torch.fx, which have no file
    """,
    re.VERBOSE,
)
_GENERATED_SITE = "(generated code)"


def is_generated(frame: str) -> bool:
    """Written by a program such as torch.compile or torch.fx, so its line numbers mean nothing to the user."""
    return _GENERATED.search(frame) is not None


def is_users(frame: str) -> bool:
    """Goes by the path alone, as the trace may come from another machine."""
    return not any(part in frame for part in _LIBRARIES) and not is_generated(frame)


def call_site(frames: Sequence[str]) -> str:
    """The innermost frame of the user's own code, or failing that of a library. `frames` has the outermost first."""
    written = [frame for frame in reversed(frames) if not is_generated(frame)]
    return next(filter(is_users, written), written[0] if written else _GENERATED_SITE)


class Stacks:
    """Frames are names of the form `file:line (function)`. A trace with only call sites has stacks of one frame."""

    def __init__(self) -> None:
        self.sites: dict[int, str] = {}
        """The call site of each stack that an event has."""
        self.code: dict[str, str] = {}
        """The source line of each frame for which the trace has one."""
        self._numbers: dict[tuple[int, str], int] = {}
        self._callers: list[int] = []
        self._frames: list[str] = []
        self._depths: list[int] = []
        self.of_site(UNKNOWN_SITE)
        self.of_site(EARLIER_SITE)
        self.add(ROOT, OUTER_FRAMES)

    def add(self, caller: int, frame: str) -> int:
        if caller != ROOT and self._depths[caller] > MAX_DEPTH:
            caller = CUT_SHORT
        stack = self._numbers.setdefault((caller, frame), len(self._frames))
        if stack == len(self._frames):
            self._callers.append(caller)
            self._frames.append(frame)
            self._depths.append(1 if caller == ROOT else self._depths[caller] + 1)
        return stack

    def of_site(self, site: str, caller: int = ROOT) -> int:
        if not site:
            return UNKNOWN
        stack = self.add(caller, site)
        self.sites.setdefault(stack, site)
        return stack

    def has_sites(self) -> bool:
        return len(self.sites) > BEFORE + 1

    def has_callers(self) -> bool:
        return max(self._depths) > 1

    def names(self) -> set[str]:
        """Of all frames and call sites."""
        return {*self._frames, *self.sites.values()}

    def frames(self, stack: int) -> tuple[str, ...]:
        """The outermost first."""
        frames = []
        while stack != ROOT:
            frames.append(self._frames[stack])
            stack = self._callers[stack]
        return tuple(reversed(frames))

    def own_frames(self, stack: int) -> tuple[str, ...]:
        """The frames of the user's own code that led to the call site, the outermost first, and then the call site."""
        site = self.sites[stack]
        inner = stack
        while inner != ROOT and self._frames[inner] != site:
            inner = self._callers[inner]
        callers = self.frames(stack if inner == ROOT else self._callers[inner])
        # The recorder keeps the code of the user's frames, even in an installed package.
        own = [frame for frame in callers if is_users(frame) or (frame in self.code and not is_generated(frame))]
        return (*own, site)
