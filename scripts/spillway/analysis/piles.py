"""Finds memory that has piled up across the iterations of a loop. docs/verdict.md has the rules."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from ..model.history import StackHistory
from ..model.report import Held, Layer
from ..model.stacks import (
    Stack,
    is_recorded,
    is_unrecorded,
    once_for_each_stack,
    python_frames_of,
    without_ranges,
)
from .roles import (
    ACTIVATIONS,
    BACKWARD,
    OPTIMIZER,
    OTHER,
    held_throughout,
    model_call_of,
    name_of,
    role_of,
)

# Fewer blocks from one stack are as likely to be what a single step needs.
FEWEST_ITERATIONS = 4

# A loop that keeps more of its blocks than this does nothing but allocate, as in setting up.
MOST_KEPT_BY_A_WORKING_LOOP = 2 / 3

# Hugging Face's Trainer gathers all predictions of an evaluation with these.
GATHERS = re.compile(r"/transformers/trainer_pt_utils\.py:.*(nested_concat|pad_and_concatenate)$")


class Pile(NamedTuple):
    history: StackHistory
    iterations: int


@once_for_each_stack
def is_gathered_by_a_trainer(stack: Stack) -> bool:
    return any(GATHERS.search(name_of(frame)) for frame in python_frames_of(stack))


def is_standing(history: StackHistory) -> bool:
    """Whether the job went on working for a quarter of its run while it held those bytes."""
    closed = history.lows[:-1]
    return bool(closed) and 4 * sum(low >= 0.9 * history.near_peak for low in closed) >= len(closed)


class Loops:
    """Counts the iterations whose blocks each stack held near the peak."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def piles(self) -> list[Pile]:
        """The largest first."""
        stacks = self._layer.history.stacks
        found = [
            Pile(each, iterations)
            for each in stacks
            if max(each.blocks, each.rises) > 1 or is_gathered_by_a_trainer(each.stack)
            if each.near_peak and is_recorded(each.stack) and not is_standing(each)
            if not self._has_levelled_off(each)
            if (iterations := self.iterations(each)) >= self._fewest_for(each)
        ]
        if not any(map(self._shows_work, found)) and not self._has_work_between(found):
            return []
        return sorted(found, key=lambda pile: -pile.history.near_peak)

    def iterations(self, history: StackHistory) -> int:
        role = role_of(history.stack)
        if role == ACTIVATIONS:
            # Only blocks count. A buffer that grows inside a model, such as a key-value cache, is
            # needed whole for the next pass.
            passes = self._passes_by_requests(history)
            # One pass makes no more blocks at one stack than the model has parameters.
            at_least = max(history.blocks // max(self._lasting_blocks, 1), 1)
            return at_least if passes is None else passes
        count = max(history.blocks, history.rises) * (role == OTHER)
        # A model that is written without modules has a loop over its layers, which is one step.
        is_one_step = self._trains_without_modules and count <= self._lasting_blocks
        return min(count, 1) if is_one_step else count

    def is_in_doubt(self, history: StackHistory) -> bool:
        """Whether its blocks could be many passes as well as one. The model's parameters would
        tell, but can't be counted among the blocks that piled up before stacks started."""
        return (
            role_of(history.stack) == ACTIVATIONS
            and FEWEST_ITERATIONS <= history.requests <= history.blocks
            and self._passes_by_requests(history) is None
            and any(map(is_unrecorded, self._layer.sites.stacks))
            and BACKWARD not in map(role_of, self._layer.sites.stacks)
        )

    def _has_levelled_off(self, history: StackHistory) -> bool:
        """Whether it is held to the end while the total stays as it is, as a full cache is. Its own
        bytes may still rise, as its blocks replace those from before stacks started."""
        total = [low for each in self._layer.overall.history.stacks for low in each.lows[-4:-1]]
        is_held = 3 * min(history.lows[-4:-1], default=0) >= history.near_peak
        return is_held and bool(total) and total[-1] - total[0] < history.near_peak / 20

    def _fewest_for(self, history: StackHistory) -> int:
        """Stacks may have started late in the loop, and so have seen only its last iterations."""
        if is_gathered_by_a_trainer(history.stack):
            return 1
        has_only_climbed = history.requests == history.rises
        return 2 if has_only_climbed and self.unrecorded_blocks > 1 else FEWEST_ITERATIONS

    @staticmethod
    def _shows_work(pile: Pile) -> bool:
        """It comes from calls of a model, or is one buffer that is replaced by ever larger ones."""
        stack, rises, blocks = pile.history.stack, pile.history.rises, pile.history.blocks
        return role_of(stack) == ACTIVATIONS or is_gathered_by_a_trainer(stack) or rises > blocks

    def _has_work_between(self, piles: list[Pile]) -> bool:
        """Whether other blocks came and went while these piled up."""
        length = max((pile.history.climb_length for pile in piles), default=0)
        kept = sum(
            each.blocks
            for each in self._layer.history.stacks
            if is_recorded(each.stack) and each.climb_length <= length
        )
        return 0 < kept <= length * MOST_KEPT_BY_A_WORKING_LOOP

    def _passes_by_requests(self, history: StackHistory) -> int | None:
        """A stack in a model may run once for each layer, so its blocks may all be of one pass.

        The blocks of one pass are the stack's requests divided by those of a line that runs once
        for each pass. That is a line beside the model's call, or else the rarest one inside it, if
        that lies outside the loop over the layers.
        The answer is None if there is no such line.
        """
        call, count = model_call_of(history.stack), history.blocks
        gap = (history.climb_length - history.repeat_length) / max(count - 2, 1)
        beside, inside = [], []
        for stack, requests, repeat_length, is_freed in self._forward_sites:
            if model_call_of(stack) != call:
                # It has run twice since the climb began, and not only after the climb had ended.
                if history.repeat_length - gap <= repeat_length <= history.climb_length:
                    beside.append(requests)
            elif is_freed:
                inside.append((requests, _line_in_the_model(stack)))
        if beside:
            return min(count, int(count * median(beside) / max(history.requests, 1)))
        (fewest, line), (most, loop) = min(inside, default=(0, 0)), max(inside, default=(0, 0))
        if line != loop and 2 * fewest <= most:
            return min(count, count * fewest // max(history.requests, 1))
        return None

    @functools.cached_property
    def _forward_sites(self) -> list[tuple[Stack, int, float, bool]]:
        """Each stack with its requests, its `repeat_length`, and whether it has freed a block.
        Workspaces and lazily made buffers haven't, and say nothing of the passes."""
        by_code: defaultdict[Stack, list[Held]] = defaultdict(list)
        for stack, site in self._layer.sites:
            if is_recorded(stack) and role_of(stack) not in (BACKWARD, OPTIMIZER):
                by_code[without_ranges(stack)].append(site)
        return [
            (
                stack,
                sum(site.requests for site in sites),
                min((site.repeat_length for site in sites if site.repeat_length), default=math.inf),
                any(site.requests > site.blocks for site in sites),
            )
            for stack, sites in by_code.items()
        ]

    @functools.cached_property
    def _trains_without_modules(self) -> bool:
        roles = set(map(role_of, self._layer.sites.stacks))
        return BACKWARD in roles and ACTIVATIONS not in roles

    @functools.cached_property
    def _lasting_blocks(self) -> int:
        """At least the number of the model's parameters."""
        return sum(
            held_throughout(each.low_blocks)
            for each in self._layer.history.stacks
            if role_of(each.stack) != ACTIVATIONS
        )

    @functools.cached_property
    def unrecorded_blocks(self) -> int:
        """Those from before stacks started that were live near the peak, and didn't last."""
        return sum(
            max(each.blocks - held_throughout(each.low_blocks), 0)
            for each in self._layer.history.stacks
            if is_unrecorded(each.stack)
        )


def _line_in_the_model(stack: Stack) -> int:
    """Its line in the outermost `forward`."""
    python = python_frames_of(stack)
    inner = python[: len(python) - len(model_call_of(stack))]
    return next((frame.offset for frame in reversed(inner) if frame.symbol.endswith("forward")), 0)
