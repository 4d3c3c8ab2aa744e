"""What each stack had live at one moment, and the ways to add that up."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from cupool._util.sites import SiteUse
from cupool.trace._stacks import Stacks

Key = TypeVar("Key", bound=Hashable)


class Amount(NamedTuple):
    bytes: int = 0
    blocks: int = 0


@dataclass(frozen=True)
class Holdings:
    """Every result has the largest first."""

    stacks: Stacks
    by_stack: dict[int, Amount]

    def grouped(self, key: Callable[[int], Key]) -> dict[Key, Amount]:
        sums: defaultdict[Key, Amount] = defaultdict(Amount)
        for stack, amount in self.by_stack.items():
            group = key(stack)
            sums[group] = Amount(sums[group].bytes + amount.bytes, sums[group].blocks + amount.blocks)
        return dict(sorted(sums.items(), key=lambda item: -item[1].bytes))

    def by_site(self) -> list[SiteUse]:
        return [SiteUse(site, *amount) for site, amount in self.grouped(self.stacks.sites.__getitem__).items()]

    def by_callers(self) -> dict[str, dict[tuple[str, ...], int]]:
        """For each call site, its bytes by the frames of the user's code that called it, the innermost first."""
        sites: defaultdict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
        for (*callers, site), amount in self.grouped(self.stacks.own_frames).items():
            sites[site][tuple(reversed(callers))] = amount.bytes
        return sites
