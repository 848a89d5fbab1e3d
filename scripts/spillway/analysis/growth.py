"""Whether a layer's memory outlasts the steps that made it. docs/verdict.md has the rules."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ..model import caches
from ..model.history import History, StackHistory
from ..model.report import DEVICE, TENSORS, Layer, Report
from ..model.stacks import Stack, is_recorded, is_unrecorded
from .piles import MOST_KEPT_BY_A_WORKING_LOOP, Loops, is_gathered_by_a_trainer
from .rises import (
    FEWEST_PERIODS,
    FEWEST_RISES,
    SMALLEST_LEAK,
    Rise,
    has_gone_before,
    head_start_of,
    is_even,
    readings_of,
    rise_of,
)
from .roles import ACTIVATIONS, BACKWARD, OTHER, PARAMETERS, role_of

TOO_SHORT, LEVEL, GROWING, LEAK = "too_short", "level", "growing", "leak"

FEWEST_ALLOCATIONS = 32  # With fewer, the periods hold too little to compare.
MOST_KEPT_BY_A_SLOW_LEAK = 1 / 8  # Loading keeps more of what it allocates, even with conversions.
MOST_BLOCKS_OF_A_SMALL_MODEL = 256  # A larger one has layers of several sizes.
LONGEST_LOADING = 300  # seconds
SHORTEST_QUIET = 1  # second


class Growth(NamedTuple):
    verdict: str = TOO_SHORT  # `GROWING` is steady growth that may be loading or a leak.
    bytes: int = 0
    stacks: tuple[tuple[Stack, int], ...] = ()  # each with its part, the largest first
    is_of_a_cache: bool = False  # A framework's pool has grown, and hides what is in use.
    only_allocates: bool = False  # Nothing came and went meanwhile, as is also so in setting up.


def growth_of(layer: Layer, report: Report) -> Growth:
    if layer.requests < FEWEST_ALLOCATIONS or not layer.overall.history.stacks:
        return Growth()
    return _Run(layer, report).growth()


class _Run:
    def __init__(self, layer: Layer, report: Report) -> None:
        self._layer, self._report, self._loops = layer, report, Loops(layer)
        self._is_collected = layer.name == TENSORS or bool(report.frameworks)

    def growth(self) -> Growth:
        layer, overall = self._layer, self._layer.overall.history
        history = self._own_history()
        rises = self._rises_in(history)
        whole = self._rises_in(overall) if history is layer.history else []
        has_all_stacks = not any(is_unrecorded(each.stack) for each in history.stacks)
        if not rises and not has_all_stacks:  # Stacks started late, which cuts a rise in two.
            history, rises = overall, whole
        if not any(is_recorded(rise.history.stack) for rise in rises) and self._ends_in_one_step():
            rises = []
        if not rises and layer.steady_growth and history.stacks:
            verdict = LEAK if self._report.ended_by else GROWING
            stacks = _largest_first(self._sites_that_grew())
            return Growth(verdict, layer.steady_growth, stacks, self._is_a_hidden_cache())
        if not rises:
            return self._late_piles() or Growth(self._level_or_too_short())

        parts = [(rise.history.stack, rise.bytes) for rise in rises]
        grown = sum(part for _, part in parts)
        if not has_all_stacks:  # The same leak had no stack at first.
            grown = max([grown, *(rise.bytes for rise in whole)])
        named = [part for part in parts if is_recorded(part[0])] or self._sites_that_grew()
        verdict = self._leak_or_loading(history, rises)
        if verdict == LEVEL:
            return Growth(LEVEL)
        only_allocates = self._share_kept(history, rises) > MOST_KEPT_BY_A_WORKING_LOOP and all(
            role_of(stack) != ACTIVATIONS for stack, _ in named
        )
        return Growth(
            verdict,
            min(grown, layer.peak),
            _largest_first(named),
            self._is_a_hidden_cache(),
            only_allocates,
        )

    def _own_history(self) -> History:
        """PyTorch's cache only follows its tensors, which are judged by themselves."""
        layer = self._layer
        if not self._lies_around_tensors():
            return layer.history if layer.history.stacks else layer.overall.history
        if not layer.history.stacks:
            return History() if 2 * layer.cache > layer.in_use else layer.overall.history
        own = [
            each
            for each in layer.history.stacks
            if is_recorded(each.stack) and not caches.is_of_a_cache(each.stack, DEVICE)
        ]
        return layer.history._replace(stacks=own)

    def _lies_around_tensors(self) -> bool:
        tensors = self._report.layers(TENSORS)
        return self._layer.name == DEVICE and any(
            each.device == self._layer.device for each in tensors
        )

    def _rises_in(self, history: History) -> list[Rise]:
        head_start, rises = head_start_of(history), []
        for each in (one for one in history.stacks if any(one.lows[-2:-1])):
            ahead = head_start * is_recorded(each.stack)
            readings = readings_of(each, self._report.ran_to_its_end)
            rise = next(filter(None, (rise_of(one, history, ahead) for one in readings)), None)
            if rise and self._spans_steps(rise, history) and self._was_kept(rise, history):
                rises.append(rise)
        if not rises:
            return []
        # One stack may only be taking over from another.
        middle = (len(history.allocations) - 1) // 2
        gained = sum(rise.history.lows[-2] - rise.history.lows[middle] for rise in rises)
        lost = sum(max(each.lows[middle] - each.lows[-2], 0) for each in history.stacks)
        return rises if gained >= SMALLEST_LEAK and 2 * lost <= gained else []

    def _ends_in_one_step(self) -> bool:
        """Whether most of what has a stack, and is held now, is a model or one pass through it. A
        rise without stacks was then the earlier part of that."""
        held: Counter[bool] = Counter()
        for each in self._layer.history.stacks:
            if is_recorded(each.stack):
                role = role_of(each.stack)
                held[role == OTHER or (role == ACTIVATIONS and self._is_many_passes(each))] += (
                    each.kept
                )
        has_repeated = any(
            each.requests > 8 * each.blocks > 0 for each in self._layer.history.stacks
        )
        return held[False] > held[True] and not has_repeated

    def _is_many_passes(self, each: StackHistory) -> bool:
        is_the_peaks = 2 * each.near_peak >= max(each.lows[-2:-1], default=0)
        is_many = self._loops.iterations(each) >= FEWEST_RISES
        return not is_the_peaks or is_many or self._loops.is_in_doubt(each)

    def _spans_steps(self, rise: Rise, history: History) -> bool:
        """Loading a model grows steadily too, and so do its first pass and its first update."""
        each = rise.history
        role = role_of(each.stack)
        if role == OTHER:
            return True
        if role == ACTIVATIONS:
            return self._is_many_passes(each)
        has_run = {ACTIVATIONS, BACKWARD} & {role_of(stack) for stack in self._layer.sites.stacks}
        return bool(has_run) and self._share_kept(history, [rise]) <= MOST_KEPT_BY_A_SLOW_LEAK

    def _was_kept(self, rise: Rise, history: History) -> bool:
        """Python also frees a leak when `main` returns, but then the model goes with it."""
        each = rise.history
        if each.kept >= 0.9 * each.lows[-2]:
            return True
        if not self._is_collected or self._report.reason != "exit":
            return False
        if not each.low_blocks:
            # Without histories, nothing tells the program's own frees from Python's last ones.
            return not self._layer.history.stacks
        span = head_start_of(history) * is_recorded(each.stack) + rise.end - rise.start
        if each.low_blocks[-2] < FEWEST_RISES or 2 * span < len(each.lows):
            return False
        models = [
            other
            for other in history.stacks
            if role_of(other.stack) == PARAMETERS or is_unrecorded(other.stack)
        ]
        early = len(history.allocations) // FEWEST_PERIODS
        return sum(other.kept for other in models) < 0.9 * sum(
            min(other.lows[early:-1]) for other in models
        ) and not any(map(is_gathered_by_a_trainer, self._layer.sites.stacks))

    def _share_kept(self, history: History, rises: list[Rise]) -> float:
        """Of what was allocated during the growth: by blocks or by bytes, whichever is less."""
        start, end = min(each.start for each in rises), max(each.end for each in rises)
        if rises[0].history.low_blocks:
            kept = sum(
                each.history.low_blocks[end] - each.history.low_blocks[start] for each in rises
            )
            made = history.allocations[end - 1] - (history.allocations[start - 1] if start else 0)
            by_blocks = kept / max(made, 1)
        else:
            by_blocks = 1
        if any(role_of(each.history.stack) not in (OTHER, ACTIVATIONS) for each in rises):
            return by_blocks
        overall = self._layer.overall
        lows, middle = overall.history.stacks[0].lows, len(overall.bytes_allocated) // 2
        if len(lows) <= FEWEST_PERIODS or lows[-2] <= lows[middle]:
            return by_blocks
        allocated = overall.bytes_allocated[-3] - overall.bytes_allocated[middle - 1]
        return min(by_blocks, (lows[-2] - lows[middle]) / max(allocated, 1))

    def _leak_or_loading(self, history: History, rises: list[Rise]) -> str:
        report = self._report
        began = history.seconds[min(rise.start for rise in rises)]
        ended = history.seconds[-2]
        is_quiet = report.seconds - ended >= max(SHORTEST_QUIET, ended - began)
        if self._is_a_hidden_cache():
            return LEVEL if is_quiet else GROWING  # A cache grows with or without a leak.
        share = self._share_kept(history, rises)
        roles = {role_of(rise.history.stack) for rise in rises}
        if share <= MOST_KEPT_BY_A_SLOW_LEAK or ended - began >= LONGEST_LOADING:
            return LEAK
        if ACTIVATIONS in roles:
            if any(self._loops.is_in_doubt(rise.history) for rise in rises):
                return GROWING
            return LEAK if self._has_run_its_course(history, rises) else GROWING
        only_allocates = share > MOST_KEPT_BY_A_WORKING_LOOP
        is_named = any(is_recorded(rise.history.stack) for rise in rises)
        if report.ran_to_its_end and self._is_collected:
            # Without stacks, loading a model and calling it once looks like keeping much.
            is_small = self._layer.requests <= MOST_BLOCKS_OF_A_SMALL_MODEL
            may_be_a_model = is_small or not all(map(is_even, rises))
            return GROWING if not is_named and may_be_a_model else LEAK
        if report.ran_to_its_end:
            # Native code may load, compute without allocating, and leave all to the driver.
            frees_nothing = self._layer.blocks == self._layer.requests
            return LEVEL if is_quiet else GROWING if frees_nothing else LEAK
        if is_quiet and only_allocates and self._is_collected:
            return LEVEL
        may_be_loading = only_allocates or is_quiet or report.reason in ("spill", "oom")
        return LEAK if is_named and not may_be_loading else GROWING

    def _has_run_its_course(self, history: History, rises: list[Rise]) -> bool:
        """If not, the growth is of a late loop that is still running, and may go when it ends."""
        start = min(rise.start for rise in rises)
        return (
            self._report.ran_to_its_end
            or 2 * start < len(history.allocations)
            or any(not is_recorded(rise.history.stack) for rise in rises)
        )

    def _is_a_hidden_cache(self) -> bool:
        layer, report = self._layer, self._report
        if layer.name != DEVICE:  # No tensor counts as a cache's.
            return 2 * layer.cache > layer.in_use
        devices = [each for each in report.devices if each.ordinal == layer.device]
        return caches.hides_its_arrays(devices[0], report) and 2 * layer.cache > layer.in_use

    def _late_piles(self) -> Growth | None:
        """The run's last loop may be too short to show in the periods."""
        if self._lies_around_tensors() or self._is_a_hidden_cache():
            return None
        parts = [
            (each.stack, each.kept)
            for each, _ in self._loops.piles()
            if each.kept >= 0.9 * each.near_peak and not has_gone_before(each)
        ]
        if (grown := sum(part for _, part in parts)) < SMALLEST_LEAK:
            return None
        return Growth(
            LEAK if self._report.ran_to_its_end else GROWING, grown, _largest_first(parts)
        )

    def _sites_that_grew(self) -> list[tuple[Stack, int]]:
        """For a report with sites but no histories, as earlier releases wrote them."""
        return [
            (stack, site.grown or site.in_use * bool(self._layer.history.stacks))
            for stack, site in self._layer.sites
            if is_recorded(stack) and (site.grown or (site.in_use and self._layer.history.stacks))
        ]

    def _level_or_too_short(self) -> str:
        lows = self._layer.overall.history.stacks[0].lows[:-1]
        if len(lows) < FEWEST_PERIODS:
            return TOO_SHORT
        # A cache that has filled up varies a little about its level.
        quarter = len(lows) // 4
        before, since = lows[-2 * quarter : -quarter], lows[-quarter:]
        return LEVEL if min(since) < max(before) + SMALLEST_LEAK else TOO_SHORT


def _largest_first(parts: list[tuple[Stack, int]]) -> tuple[tuple[Stack, int], ...]:
    return tuple(sorted(parts, key=lambda part: -part[1]))
