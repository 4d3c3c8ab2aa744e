"""Which frame of one trace is which of another, when the program has moved to another folder or been edited."""

import bisect
from collections import defaultdict

from cupool._util.sites import split_site, without_folder
from cupool.trace._stacks import Stacks


def matching_frames(before: Stacks, after: Stacks) -> dict[str, str]:
    """For each frame of `before`, its name in `after`, or else a name that no other frame has."""
    matches = _unchanged(before, after)
    matches |= _edited(before.names() - matches.keys(), after.names() - set(matches.values()), matches)
    taken = after.names()
    for frame in before.names() - matches.keys():
        matches[frame] = f"{frame} [before]" if frame in taken else frame
    return matches


def _place(frame: str) -> tuple[str, int, str]:
    """The file's name without its folder, the line and the function."""
    return split_site(without_folder(frame))


def _unchanged(before: Stacks, after: Stacks) -> dict[str, str]:
    """Frames with the same file name, function and code. If a trace lacks the code, the line number stands in."""
    use_code = bool(before.code and after.code)

    def groups(stacks: Stacks) -> dict[tuple[str, str, str | int], list[str]]:
        alike = defaultdict(list)
        for frame in sorted(stacks.names(), key=split_site):
            filename, line, function = _place(frame)
            code = stacks.code.get(frame) if use_code else None
            alike[filename, function, code or line].append(frame)
        return alike

    matches: dict[str, str] = {}
    new_groups = groups(after)
    for key, old in groups(before).items():
        new = new_groups.get(key, [])
        if len(old) != len(new):
            same = set(old) & set(new)
            matches |= {frame: frame for frame in same}
            old = [frame for frame in old if frame not in same]
            new = [frame for frame in new if frame not in same]
        matches |= dict(zip(old, new, strict=False))
    return matches


def _edited(old: set[str], new: set[str], unchanged: dict[str, str]) -> dict[str, str]:
    """A line whose code differs is still the same line, if it has moved as far as its nearest unchanged neighbour."""
    shifts: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for frame, match in sorted(unchanged.items(), key=lambda pair: _place(pair[0])):
        filename, line, _ = _place(frame)
        shifts[filename].append((line, _place(match)[1] - line))

    unmatched = {_place(frame): frame for frame in sorted(new)}
    matches = {}
    for frame in sorted(old):
        filename, line, function = _place(frame)
        below = bisect.bisect(shifts[filename], (line,))
        for _, shift in shifts[filename][max(below - 1, 0) : below + 1] or [(line, 0)]:
            if (filename, line + shift, function) in unmatched:
                matches[frame] = unmatched.pop((filename, line + shift, function))
                break
    return matches
