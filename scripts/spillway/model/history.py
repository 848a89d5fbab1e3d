"""How memory rose and fell over a run. docs/reports.md defines the figures."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from .stacks import Stack

OVERALL_PERIODS = 16


class StackHistory(NamedTuple):
    """Of one stack, or of a whole layer. The last three have an entry for each period."""

    stack: Stack = ()
    requests: int = 0
    last_request: int = 0
    kept: int = 0  # what the program itself never freed
    near_peak: int = 0
    blocks: int = 0  # near the peak, like the next three
    rises: int = 0
    climb_length: int = 0
    repeat_length: int = 0
    lows: Sequence[int] = ()
    low_blocks: Sequence[int] = ()  # empty if blocks weren't counted
    at_period_peak: Sequence[int] = ()


class History(NamedTuple):
    """The run is cut into periods. The last is still open, and may hold the final frees."""

    seconds: Sequence[float] = ()  # at the end of each period, like `allocations`
    allocations: Sequence[int] = ()
    stacks: Sequence[StackHistory] = ()


class Overall(NamedTuple):
    """A layer's history with all its stacks as one. Every report with a timeline has it."""

    history: History = History()
    bytes_allocated: Sequence[int] = ()  # up to the end of each period
    gradual: int = 0  # what the ascent to the peak gained in small steps


class Timeline(NamedTuple):
    """Each field has an entry for each sample."""

    seconds: Sequence[float]
    allocations: Sequence[int]
    bytes_allocated: Sequence[int]
    lows: Sequence[int]
    peaks: Sequence[int]


def overall_of(timeline: Timeline, kept: int) -> Overall:
    """Samples are uneven, so they are regrouped into periods of equally many allocations."""
    if not timeline.allocations or not (total := max(timeline.allocations)):
        return Overall()
    # The sample with the last allocation may also hold the frees at the program's end.
    usable = max(min(bisect.bisect_left(timeline.allocations, total), len(timeline.lows) - 1), 1)
    count = min(OVERALL_PERIODS, usable)
    ends = [
        min(bisect.bisect_left(timeline.allocations, total * part / count), usable - 1)
        for part in range(1, count + 1)
    ]
    starts = [0, *(end + 1 for end in ends)]
    lows = [min(timeline.lows[min(start, end) : end + 1]) for start, end in zip(starts, ends)] + [
        min(timeline.lows[usable:], default=0)
    ]
    ends.append(len(timeline.lows) - 1)
    whole = StackHistory(requests=total, last_request=total, kept=kept, lows=lows)
    history = History(
        [timeline.seconds[end] for end in ends],
        [timeline.allocations[end] for end in ends],
        [whole],
    )
    return Overall(history, [timeline.bytes_allocated[end] for end in ends], _gradual(timeline))


def _gradual(timeline: Timeline) -> int:
    peak = max(timeline.peaks)
    at = timeline.peaks.index(peak)
    gained, level = 0, timeline.lows[at]
    for low in reversed(timeline.lows[:at]):
        if low < level:
            gained += level - low if level - low <= peak // 8 else 0
            level = low
    return gained
