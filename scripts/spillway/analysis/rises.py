"""Finds steady growth in one stack's history.

It goes by the least that the stack held in each period, which a step's temporaries don't lift.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..model.history import History, StackHistory
from ..model.stacks import is_recorded, is_unrecorded

SMALLEST_LEAK = 1 << 20  # Less is a list of losses or the like, which does no harm.
FEWEST_PERIODS = 8
FEWEST_RISES = 3


class Rise(NamedTuple):
    """One stack's steady growth, from the period `start` to the period `end`."""

    history: StackHistory
    start: int
    end: int

    @property
    def bytes(self) -> int:
        lows = self.history.lows[:-1]
        # What it holds now includes the open period's growth, and perhaps a step's temporaries.
        in_a_period = (lows[-1] - lows[self.start]) // (self.end - self.start)
        now = min(max(self.history.kept, lows[-1]), lows[-1] + 3 * in_a_period)
        gained = now - lows[self.start]
        if is_recorded(self.history.stack):
            return gained
        # Memory without a stack includes the model, which was loaded in the first periods.
        return min(gained, 2 * (gained + lows[self.start] - lows[len(lows) // 2]) or gained)


def rise_of(each: StackHistory, history: History, head_start: int) -> Rise | None:
    """None unless the stack has grown steadily for as long as it went on allocating.

    `head_start` is the number of periods in which memory grew before stacks started.
    """
    lows, blocks = each.lows[:-1], each.low_blocks[:-1]
    middle, last = len(lows) // 2, len(lows) - 1
    if len(lows) < FEWEST_PERIODS or lows[last] <= lows[middle]:
        return None
    # Blocks are steadier than bytes, as those in a full cache may vary in size.
    has_more_blocks = bool(blocks) and blocks[last] > blocks[middle]
    series = blocks if has_more_blocks else lows
    start = last
    while start > 0 and series[start - 1] <= series[start]:
        start -= 1
    rises = [at for at in range(start + 1, last + 1) if series[at] > series[at - 1]]
    late = [at for at in rises if at > middle]
    if len(rises) < FEWEST_RISES or len(late) < (2 if has_more_blocks else FEWEST_RISES):
        return None
    if 2 * max(lows[:start], default=0) >= lows[last] >= 4 * lows[start]:
        return None  # A pile as high has come and gone before.
    largest_step = max(lows[at] - lows[at - 1] for at in late)
    if not has_more_blocks and (
        start > middle or 3 * largest_step > 2 * (lows[last] - lows[middle])
    ):
        return None
    # The same few blocks must grow as one buffer does that is replaced by ever larger ones.
    if blocks and not has_more_blocks and 4 * (lows[last] - lows[middle]) < lows[last]:
        return None

    longest_pause = max(after - before for before, after in zip(late, late[1:]))
    if last - rises[-1] > longest_pause:
        has_gone_on = each.last_request > history.allocations[rises[-1] + longest_pause]
        if has_gone_on or head_start + rises[-1] - rises[0] < middle:
            return None  # It has levelled off, or was loading.
    return Rise(each, rises[0] - 1, rises[-1])


def readings_of(each: StackHistory, has_ended: bool) -> Iterator[StackHistory]:
    """In a short run a period holds only part of a step, so its low has some temporaries in it.
    After the lows as they are, this gives two readings that leave those out."""
    yield each
    if len(each.lows) <= FEWEST_PERIODS or max(each.lows) < SMALLEST_LEAK / 64:
        return
    if len(each.lows) > 2 * FEWEST_PERIODS:
        yield each._replace(lows=_in_pairs(each.lows), low_blocks=_in_pairs(each.low_blocks))
    if has_ended and each.low_blocks and each.lows[-2] <= 2 * each.kept:
        floors = _floors(each.lows, each.kept)
        yield each._replace(lows=floors, low_blocks=_floors(each.low_blocks, max(each.low_blocks)))


def _in_pairs(lows: Sequence[int]) -> list[int]:
    """Each period gets the lower of its pair's lows. The pairs end with the last closed period."""
    closed = lows[:-1]
    odd = len(closed) % 2
    starts = (max(at - (at + odd) % 2, 0) for at in range(len(closed)))
    return [*(min(closed[start : start + 2]) for start in starts), *lows[-1:]]


def _floors(lows: Sequence[int], at_the_end: int) -> list[int]:
    """What was held from each period on."""
    floors = itertools.accumulate(reversed(lows[:-1]), min, initial=at_the_end)
    return list(floors)[::-1]


def is_even(rise: Rise) -> bool:
    """Whether each period after the first has gained about as much as any other."""
    lows = rise.history.lows[rise.start + 1 : rise.end + 1]
    gains = [after - before for before, after in zip(lows, lows[1:])]
    return 4 * max(gains) <= 5 * min(gains)


def head_start_of(history: History) -> int:
    unrecorded = [each.lows[1:-1] for each in history.stacks if is_unrecorded(each.stack)]
    lows = list(map(sum, zip(*unrecorded)))
    return sum(after > before for before, after in zip(lows, lows[1:]))


def has_gone_before(each: StackHistory) -> bool:
    """Whether an earlier pile of the same stack has come and gone."""
    if each.requests <= max(each.blocks, each.rises):
        return False
    highs = itertools.accumulate(each.at_period_peak, max)
    has_fallen = any(
        2 * high >= each.near_peak > 4 * low for high, low in zip(highs, each.lows[1:-1])
    )
    return has_fallen or not any(each.lows[:-1])
