"""Works out from a snapshot's changes the evidence that the library records as a job runs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..model.history import OVERALL_PERIODS, History, StackHistory
from ..model.report import Held, SiteTable
from ..model.stacks import Stack
from .torch_snapshot import Change

MOST_HISTORIES = 64


@dataclass
class _Site:
    stack: Stack
    requests: int = 0
    blocks: int = 0
    in_use: int = 0
    peak: int = 0
    last_requests: tuple[int, int] = (0, 0)  # the latest first
    base: int = 0  # These four are of its climb, which ends when it frees most of its gain.
    top: int = 0
    rises: int = 0
    climb_start: int = 0
    at_peak: tuple[int, int, int, int, int] = (0, 0, 0, 0, 0)  # as in `StackHistory`
    lows: list[int] = field(default_factory=lambda: [0])
    low_blocks: list[int] = field(default_factory=lambda: [0])
    at_period_peak: list[int] = field(default_factory=list)

    def allocate(self, size: int, number: int) -> None:
        self.requests, self.blocks, self.in_use = (
            self.requests + 1,
            self.blocks + 1,
            self.in_use + size,
        )
        self.peak, self.last_requests = max(self.peak, self.in_use), (number, self.last_requests[0])
        if self.in_use > self.top:
            self.climb_start = self.climb_start if self.rises else number
            self.top, self.rises = self.in_use, self.rises + 1

    def free(self, size: int) -> None:
        self.blocks, self.in_use = self.blocks - 1, self.in_use - size
        self.lows[-1] = min(self.lows[-1], self.in_use)
        self.low_blocks[-1] = min(self.low_blocks[-1], self.blocks)
        if 4 * (self.in_use - self.base) <= self.top - self.base:
            self.base, self.top, self.rises, self.climb_start = self.in_use, self.in_use, 0, 0

    def note_peak(self, number: int) -> None:
        since = [each and number - each + 1 for each in (self.climb_start, self.last_requests[1])]
        self.at_peak = self.in_use, self.blocks, self.rises, since[0], since[1]


def evidence_of(
    changes: Sequence[Change], live: Sequence[int], start: int
) -> tuple[SiteTable, History]:
    """`live` has the bytes of all tensors after each change, and `start` is in microseconds."""
    made = [at for at, each in enumerate(changes) if each.address is not None and each.size > 0]
    if not made:
        return SiteTable(), History()
    sites = {id(changes[at].stack): changes[at].stack for at in made}
    by_stack = {key: _Site(stack) for key, stack in sites.items()}
    length = -(-len(made) // OVERALL_PERIODS)
    ends = [at + 1 for at in made[length - 1 :: length]] + [len(changes)]
    peak_at = max(reversed(made), key=live.__getitem__)
    numbers, owners = itertools.count(1), {}
    seconds, allocations, number = [], [], 0
    for first, end in zip([0, *ends], ends):
        fullest = max(range(first, end), key=live.__getitem__, default=None)
        for at, (_, address, size, stack) in enumerate(changes[first:end], first):
            if address is not None and size > 0:
                owners[address] = by_stack[id(stack)]
                owners[address].allocate(size, number := next(numbers))
            elif address is not None and size:
                owners[address].free(-size)
            for site in by_stack.values() if at == peak_at else ():
                site.note_peak(number)
            for site in by_stack.values() if at == fullest else ():
                site.at_period_peak.append(site.in_use)
        seconds.append(max(changes[end - 1].microseconds - start, 0) / 1e6)
        allocations.append(number)
        for site in by_stack.values():
            site.at_period_peak += [site.in_use] * (fullest is None)
            site.lows.append(site.in_use)
            site.low_blocks.append(site.blocks)

    heaviest = sorted(by_stack.values(), key=lambda site: -max(site.at_peak[0], site.in_use))
    table = SiteTable.of([(site.stack, _held(site)) for site in by_stack.values()])
    return table, History(seconds, allocations, list(map(_history, heaviest[:MOST_HISTORIES])))


def _held(site: _Site) -> Held:
    at_peak, *_, repeat_length = site.at_peak
    return Held(
        site.requests, site.blocks, site.in_use, site.peak, at_peak, 0, 0, at_peak, repeat_length
    )


def _history(site: _Site) -> StackHistory:
    periods = site.lows[:-1], site.low_blocks[:-1], site.at_period_peak
    return StackHistory(
        site.stack, site.requests, site.last_requests[0], site.in_use, *site.at_peak, *periods
    )
