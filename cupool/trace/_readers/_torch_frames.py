"""The frames of a PyTorch snapshot, which mix Python with C++, as a stack and a call site that mean something."""

import re
from typing import Any

from cupool._util.sites import site_name
from cupool.trace._stacks import call_site

_BACKWARD_PASS = "(backward pass)"
_BACKWARD_STEP = re.compile(r"torch::autograd::(?:generated::)?([\w:<>]+::apply)(?:\(|$)")
_ENGINE_WORK = re.compile(r"torch::autograd::(?!VariableType)(?:\(anonymous namespace\)::)?([\w:]+)")
_OPERATOR = re.compile(r"at::_ops::(\w+)::call")
_FUNCTION = re.compile(r"(?:^| )([\w:~]+)(?:[<(]|$)")
# The frames that take the stack and allocate, which every block has.
_PLUMBING = re.compile(
    r"torch::unwind|CapturedTraceback|gather_with_cpp|c10::|at::detail::|empty|^\?*$|^_*(clone|start_thread)"
)


def read_frames(frames: list[Any]) -> tuple[list[str], str]:
    """The stack, the outermost frame first, and its call site. PyTorch lists the innermost frame first."""
    python = [_name(frame) for frame in reversed(frames) if _is_python(frame["filename"])]
    return (python, call_site(python)) if python else _without_python(frames)


def _is_python(filename: str) -> bool:
    return filename.endswith(".py") or filename.startswith("<")


def _name(frame: Any) -> str:
    line = frame["line"] if isinstance(frame["line"], int) else 0
    return site_name(frame["filename"], line, "" + frame["name"])


def _matches(pattern: re.Pattern[str], names: list[str]) -> list[str]:
    return [match[1] for match in map(pattern.search, names) if match]


def _without_python(frames: list[Any]) -> tuple[list[str], str]:
    """The backward pass runs in threads of its own, where the step says most, such as ConvolutionBackward0::apply."""
    names = [frame["name"][:1000] for frame in frames]
    if names[1:] and names[-1] == _BACKWARD_PASS:  # cupool's own export
        return names[::-1], names[-2]
    operator = [f"aten::{name}" for name in _matches(_OPERATOR, names)[-1:]]
    # Between steps, the engine itself allocates to add up gradients.
    steps = _matches(_BACKWARD_STEP, names) or _matches(_ENGINE_WORK, names)
    if steps:
        return [_BACKWARD_PASS, steps[0], *operator], steps[0]
    if operator:
        return operator, operator[0]
    for frame, name in zip(frames, names, strict=True):
        function = _matches(_FUNCTION, [name.replace("(anonymous namespace)::", "")]) or [name]
        if not _PLUMBING.search(function[0]):
            site = _name({**frame, "name": function[0]}) if frame["line"] else function[0]
            return [site], site
    return [], ""
