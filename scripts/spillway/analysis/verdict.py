"""The one judge: why a process needed the memory that it did. docs/verdict.md has the rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..model.report import DEVICE, Device, Event, Holder, Layer, Neighbour, Report, Shortage
from ..model.stacks import Stack, is_recorded, is_unrecorded
from .growth import GROWING, LEAK, Growth, growth_of
from .piles import Loops, Pile, is_gathered_by_a_trainer
from .roles import BACKWARD, OPTIMIZER, PARAMETERS, Split, held_throughout, role_of, split_of

NONE, SIZE, ACCUMULATION, FRAGMENTATION, NEIGHBOUR, UNKNOWN = (
    "none",
    "size",
    "accumulation",
    "fragmentation",
    "neighbour",
    "unknown",
)

# What an unknown verdict lacks.
STACKS, THE_END, THE_DRIVERS_REASON = "stacks", "the end of the run", "the driver's reason"

# A little is always lost in gaps, and a context alone takes some of the device. Less than this
# share of the device is never the cause.
NOTABLE_SHARE = 1 / 10

# With more unexplained blocks than this at the peak, they may as well be a loop's as one step's.
MOST_BLOCKS_OF_A_PLAIN_STEP = 16

# A verdict names this many holders at most, and none with less than this share of the job's need.
MOST_HOLDERS, SMALLEST_HOLDER = 3, 1 / 20


class Verdict(NamedTuple):
    cause: str = NONE
    device: Device | None = None  # the fullest one
    layer: Layer | None = None  # the one with the memory behind the cause
    needed: int = 0  # the most that was live at once
    refused: int = 0  # what was live at the last refusal, with that request; 0 if none was refused
    room: int = 0  # what the job had; 0 if that isn't known
    bytes: int = 0  # how much the cause accounts for
    stacks: tuple[tuple[Stack, int], ...] = ()  # behind the cause, each with its bytes
    iterations: int = 0  # of an accumulation
    split: Split | None = None  # only under PyTorch
    shortage: Shortage | None = None
    missing: str = ""  # of an unknown verdict
    neighbours: tuple[Neighbour, ...] = ()  # those that had the room, largest first
    holders: tuple[Holder, ...] = ()  # the variables that may be behind the cause, largest first
    is_of_leftovers: bool = False  # The leak is a notebook's old outputs, or a traceback.

    @property
    def wanted(self) -> int:
        return max(self.needed, self.refused)


class Judgement(NamedTuple):
    """The verdict on a process, and the growth of each of its layers."""

    report: Report
    verdict: Verdict
    growths: list[tuple[Layer, Growth]]


def judge(report: Report) -> Judgement:
    growths = [(layer, growth_of(layer, report)) for layer in report.layers()]
    verdicts = [_Case(device, report, growths).verdict() for device in report.devices]
    return Judgement(report, max(verdicts, key=urgency, default=Verdict()), growths)


def urgency(verdict: Verdict) -> tuple[bool, bool, float, int]:
    """Orders devices, and a job's ranks."""
    fullness = verdict.wanted / verdict.room if verdict.room else 0
    has_run_short = verdict.shortage is not None
    return has_run_short, verdict.cause != NONE, fullness, verdict.bytes


def bytes_needed(device: Device) -> int:
    """PyTorch's cache doesn't count, but its tensors and what lies beside the cache do."""
    if not device.tensors or not device.tensor_cache:
        return device.memory.peak
    cache = device.tensor_cache
    return max(device.tensors.peak + cache.beside_at_peak, device.memory.peak - cache.reserved_peak)


class _Case:
    def __init__(self, device: Device, report: Report, growths: list[tuple[Layer, Growth]]) -> None:
        self._device, self._report = device, report
        self._layer = device.tensors or device.memory
        self._events = [each for each in report.events if each.device == device.ordinal]
        self._grown, self._growth = max(
            (each for each in growths if each[0] is device.tensors or each[0] is device.memory),
            key=lambda each: (each[1].verdict == LEAK, each[1].bytes),
        )

    def verdict(self) -> Verdict:
        device, growth = self._device, self._growth
        facts = self._facts()
        if facts.shortage is not None:
            verdict = self._of_shortage(facts, facts.shortage)
        elif growth.verdict in (LEAK, GROWING):
            verdict = self._of_growth(facts)
        else:
            verdict = facts
        verdict = self._with_holders(verdict)
        if "PyTorch" not in self._report.frameworks:
            return verdict
        keeps_results = verdict.cause in (LEAK, ACCUMULATION, UNKNOWN)
        return verdict._replace(split=split_of(device, verdict.needed, keeps_results))

    def _with_holders(self, verdict: Verdict) -> Verdict:
        """A model and its optimiser hold memory for good reason, so they are never blamed."""
        # After a refusal, the last traceback may be that of the refusal itself.
        suspects = [
            each
            for each in self._report.holders
            if each.kind not in ("model", "rest", "stopped")
            and not (each.kind == "traceback" and verdict.refused)
        ]
        leftovers = tuple(each for each in suspects if each.is_leftover)
        wasted = sum(each.bytes for each in leftovers)
        # Holders are counted for the whole process, so they explain only a single device.
        if (
            verdict.shortage is not None
            and len(self._report.devices) == 1
            and wasted >= max(verdict.wanted - verdict.room, NOTABLE_SHARE * verdict.room)
        ):
            return verdict._replace(
                cause=LEAK,
                bytes=wasted,
                stacks=(),
                missing="",
                holders=leftovers,
                is_of_leftovers=True,
            )
        if verdict.cause not in (LEAK, ACCUMULATION, UNKNOWN):
            suspects = list(leftovers) if verdict.cause != NONE else []
        large = [each for each in suspects if each.bytes >= SMALLEST_HOLDER * verdict.needed]
        return verdict._replace(holders=tuple(large[:MOST_HOLDERS]))

    def _facts(self) -> Verdict:
        figures = self._device.bytes
        now = Shortage(outside=figures["outside"], limit=figures["allowed"] or figures["total"])
        with_figures = [each for each in self._events if each.shortage]
        shortage = with_figures[-1].shortage if with_figures else None
        if shortage is None and (self._events or figures["spilled_peak"]):
            shortage = now._replace(stranded=figures["stranded"])
        then = shortage or now
        unused = (figures["total"] or then.limit) - then.outside - then.headroom
        refusals = [each for each in with_figures if each.kind != "spill"]
        needed = bytes_needed(self._device)
        if self._report.reason == "spill" and self._device.tensors and with_figures:
            needed = max(needed, _wanted_at(with_figures[-1]))  # Its tensor isn't counted yet.
        return Verdict(
            device=self._device,
            layer=self._layer,
            needed=needed,
            refused=_wanted_at(refusals[-1]) if refusals else 0,
            room=max(min(then.limit, unused), 0),
            shortage=shortage,
        )

    def _of_growth(self, facts: Verdict) -> Verdict:
        growth = self._growth
        verdict = facts._replace(layer=self._grown, bytes=growth.bytes, stacks=growth.stacks)
        if growth.verdict == LEAK:
            return verdict._replace(cause=LEAK)
        loops = Loops(self._grown)
        lacks_stacks = any(map(loops.is_in_doubt, self._grown.history.stacks)) or (
            self._report.reason == "exit" and not growth.stacks and not growth.is_of_a_cache
        )
        return verdict._replace(cause=UNKNOWN, missing=STACKS if lacks_stacks else THE_END)

    def _of_shortage(self, facts: Verdict, shortage: Shortage) -> Verdict:
        wanted, room, growth = facts.wanted, facts.room, self._growth
        notable = NOTABLE_SHARE * shortage.limit
        wasted = shortage.stranded + shortage.padding + shortage.beside_tensors
        leaked = growth.bytes if growth.verdict == LEAK else 0
        cache = self._device.tensor_cache  # No setting closes the gaps of expandable segments.
        avoidable = wasted - shortage.beside_tensors * bool(cache and cache.is_expandable)
        is_fragmented = wanted <= room and (avoidable >= notable or shortage.fits_without_pools)
        if facts.refused and (pile := self._interrupted_pile(facts, wasted)):
            return pile
        if is_fragmented and (growth.only_allocates or leaked < min(wasted, wanted / 2)):
            return facts._replace(cause=FRAGMENTATION, bytes=wasted)
        if 2 * leaked >= wanted > 0:
            return self._of_growth(facts)
        total = self._device.bytes["total"] or shortage.limit
        alone = min(shortage.limit, total - shortage.headroom)
        if wanted <= alone and alone - room >= notable and wanted + wasted + notable > room:
            return facts._replace(
                cause=NEIGHBOUR, bytes=shortage.outside, neighbours=self._neighbours(shortage)
            )
        if wanted + wasted + notable < room or not wanted:
            return facts._replace(cause=UNKNOWN, missing=THE_DRIVERS_REASON)
        return self._of_own_need(facts)

    def _neighbours(self, shortage: Shortage) -> tuple[Neighbour, ...]:
        """A process that had little of what lay outside the pools isn't to blame for it."""
        found = next((each.neighbours for each in self._events if each.shortage is shortage), ())
        return tuple(each for each in found if each.bytes >= NOTABLE_SHARE * shortage.outside)

    def _interrupted_pile(self, facts: Verdict, wasted: int) -> Verdict | None:
        """A loop that was refused would have gone on piling up, even with no gaps."""
        request = self._events[-1]
        if is_gathered_by_a_trainer(request.stack):
            stacks = ((request.stack, request.bytes),)
            return facts._replace(cause=ACCUMULATION, bytes=request.bytes, stacks=stacks)
        piles = Loops(self._layer).piles()
        if self._report.is_cut_short and 2 * self._bytes_in(piles) >= max(wasted, facts.wanted / 2):
            return self._of_own_need(facts)
        return None

    def _of_own_need(self, facts: Verdict) -> Verdict:
        """A leak or a pile is the cause if the job about fits without it, or it is half of all."""
        excess = max(facts.wanted - facts.room, facts.room / 20)
        enough = min(0.8 * excess, facts.wanted / 2)
        growth, loops = self._growth, Loops(self._layer)
        piles = loops.piles()
        piled = self._bytes_in(piles)
        leaked = growth.bytes if growth.verdict == LEAK else 0
        leaking = {id(stack) for stack, _ in growth.stacks} if leaked else set()
        passing = [pile for pile in piles if id(pile.history.stack) not in leaking]
        if leaked and leaked >= (others := self._bytes_in(passing)) and leaked + others >= enough:
            return self._of_growth(facts)
        if piles and piled >= enough:
            return facts._replace(
                cause=ACCUMULATION,
                bytes=piled,
                stacks=tuple((pile.history.stack, pile.history.near_peak) for pile in piles),
                iterations=piles[0].iterations if self._saw_all_of(piles[0]) else 0,
            )
        if growth.verdict == GROWING and growth.bytes >= enough and not self._ended_in_a_step():
            return self._of_growth(facts)
        if self._may_hide_a_pile(loops, enough):
            return facts._replace(cause=UNKNOWN, missing=STACKS)
        return facts._replace(cause=SIZE, bytes=facts.wanted, stacks=self._stacks_at_peak())

    def _saw_all_of(self, pile: Pile) -> bool:
        """Stacks may have started in the middle of its loop."""
        history = pile.history
        has_run_before = history.requests > max(history.blocks, history.rises)
        has_all_stacks = not any(map(is_unrecorded, self._layer.sites.stacks))
        return has_all_stacks or (has_run_before and not self._passing(is_unrecorded))

    def _bytes_in(self, piles: list[Pile]) -> int:
        """What passed before stacks started is taken to be like what passed after."""
        piled = sum(pile.history.near_peak for pile in piles)
        is_most = piled and 2 * piled >= self._passing(is_recorded)
        return piled + (self._passing(is_unrecorded) if is_most else 0)

    def _passing(self, is_counted: Callable[[Stack], bool]) -> int:
        """Of the peak, what those stacks held that didn't last."""
        return sum(
            max(each.near_peak - held_throughout(each.lows), 0)
            for each in self._layer.history.stacks
            if is_counted(each.stack)
        )

    def _ended_in_a_step(self) -> bool:
        """Whether the request that ran short was plainly a model's, and not a loop's."""
        stacks = [each.stack for each in self._events]
        return any(role_of(stack) in (PARAMETERS, BACKWARD, OPTIMIZER) for stack in stacks)

    def _may_hide_a_pile(self, loops: Loops, enough: float) -> bool:
        layer = self._layer
        recorded = [stack for stack in layer.sites.stacks if is_recorded(stack)]
        if self._ended_in_a_step() or BACKWARD in map(role_of, recorded):
            return False
        if (
            sum(each.near_peak for each in layer.history.stacks if loops.is_in_doubt(each))
            >= enough
        ):
            return True
        if layer.name != DEVICE and layer.history.stacks:
            is_large = self._passing(is_unrecorded) >= max(enough, layer.peak / 4)
            return is_large and loops.unrecorded_blocks > MOST_BLOCKS_OF_A_PLAIN_STEP
        if any(each.near_peak for each in layer.history.stacks if is_recorded(each.stack)):
            return False
        overall = layer.overall.history.stacks
        lasting = held_throughout(overall[0].lows) if overall else 0
        return min(layer.overall.gradual, layer.peak - lasting) >= max(enough, layer.peak / 2)

    def _stacks_at_peak(self) -> tuple[tuple[Stack, int], ...]:
        """The stacks that held the peak. A request that was refused counts as one of them."""
        held = [
            (stack, site.near_peak or site.at_peak)
            for stack, site in self._layer.sites
            if is_recorded(stack) and (site.near_peak or site.at_peak)
        ]
        asked = [(each.stack, each.bytes) for each in self._events[-1:] if each.stack]
        if not held or (self._events and self._events[-1].kind != "spill"):
            held += asked
        return tuple(sorted(held, key=lambda part: -part[1]))


def _wanted_at(event: Event) -> int:
    shortage = event.shortage or Shortage()
    return max(shortage.live - shortage.beside_tensors, 0) + event.bytes
