"""A verdict as the paragraphs that `show` and the page lead with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..analysis import roles, source
from ..analysis.growth import LEAK
from ..analysis.sites import Site, Sites, name_of
from ..analysis.verdict import (
    ACCUMULATION,
    FRAGMENTATION,
    NEIGHBOUR,
    SIZE,
    STACKS,
    THE_DRIVERS_REASON,
    THE_END,
    UNKNOWN,
    Verdict,
)
from ..model.report import Report, Shortage
from ..model.stacks import Stack
from ..text import exact_size, size
from . import advice, holder_words

ROLE_NAMES = {roles.OPTIMIZER: "optimiser state", roles.OTHER: "other memory"}
MOST_LIBRARY_FRAMES = 6


class Finding(NamedTuple):
    text: str
    details: Sequence[str] = ()


def main_stack(stacks: Sequence[tuple[Stack, int]], sites: Sites) -> tuple[Stack, int]:
    """The largest stack of the line that accounts for the most, and that line's bytes."""
    by_line: Counter[Site] = Counter()
    for stack, held in stacks:
        by_line[sites.by_line(stack)] += held
    if not by_line:
        return (), 0
    ((line, held),) = by_line.most_common(1)
    return next(stack for stack, _ in stacks if sites.by_line(stack) == line), held


def paragraphs(verdict: Verdict, report: Report, sites: Sites) -> list[Finding]:
    if verdict.device is None:
        return []
    found = [Finding(_need(verdict, report), _parts(verdict) + _caveats(verdict, report))]
    if cause := _cause(verdict, report):
        details = where(verdict, report, sites) + holder_words.blamed(verdict.holders)
        details.append(advice.step_for(verdict, report))
        found.append(Finding(cause, details))
    return found


def _need(verdict: Verdict, report: Report) -> str:
    assert verdict.device is not None
    subject = "The job" if report.ended_by else "Up to this report, the job"
    device = f"device {verdict.device.ordinal}"
    had = f", and had {exact_size(verdict.room)}" if verdict.room else ""
    if verdict.refused > verdict.needed:
        return (
            f"{subject} needed at least {exact_size(verdict.refused)} at once on {device}{had}. It "
            f"held at most {exact_size(verdict.needed)}, as a request was refused."
        )
    fitted = " It fitted." if verdict.shortage is None and verdict.room >= verdict.needed else ""
    return f"{subject} needed {exact_size(verdict.needed)} at once on {device}{had}.{fitted}"


def _parts(verdict: Verdict) -> list[str]:
    split = verdict.split
    if split and (split.bytes[roles.PARAMETERS] or split.bytes[roles.ACTIVATIONS]):
        parts = {ROLE_NAMES.get(role, role): held for role, held in split.bytes.items()}
        estimate = "Part of that has no stack, and is sorted by when it was made."
        return [_listed(parts), *[estimate] * split.is_estimated]
    if llama := advice.llama_parts(verdict):
        rest = max(verdict.wanted - sum(llama.values()), 0)
        return [_listed(dict(llama.most_common()) | {"other memory": rest})]
    return []


def _caveats(verdict: Verdict, report: Report) -> list[str]:
    caveats = []
    if (
        verdict.shortage
        and verdict.wanted <= verdict.room
        and verdict.missing != THE_DRIVERS_REASON
        and verdict.cause != FRAGMENTATION
    ):
        caveats.append("The rest of the device went to rounding, gaps and headroom.")
    if verdict.refused and report.is_cut_short:
        caveats.append("The job got no further, so it may need more than this report shows.")
    return caveats


def _listed(parts: dict[str, int]) -> str:
    listed = ", ".join(f"{size(held)} of {name}" for name, held in parts.items() if held)
    return f"At the peak: {listed}."


def _cause(verdict: Verdict, report: Report) -> str:
    assert verdict.layer is not None
    what, amount = verdict.layer.title, size(verdict.bytes)
    if verdict.is_of_leftovers:
        return f"This is a leak: {amount} was kept only by old outputs of cells or by a traceback."
    if verdict.cause == LEAK:
        return f"This is a leak: {what} grew steadily, by {amount} that the job still held."
    if verdict.cause == ACCUMULATION:
        count = f"{verdict.iterations:,} iterations" if verdict.iterations > 1 else "the iterations"
        return f"This is an accumulation: {amount} piled up across {count} of one loop."
    if verdict.cause == SIZE:
        return "This is the job's size: it needs that much at once."
    # A job that ended on a refusal might have gone on to need more.
    subject = "request" if verdict.refused else "job"
    if verdict.cause == FRAGMENTATION:
        return f"This is fragmentation: the {subject} would have fitted, but {_gaps(verdict)}."
    if verdict.cause == NEIGHBOUR and verdict.neighbours:
        named = ", ".join(
            f"process {each.pid}{f' ({each.command})' * bool(each.command)} with {size(each.bytes)}"
            for each in verdict.neighbours
        )
        return f"The {subject} would have fitted, but a neighbour has the room: {named}."
    if verdict.cause == NEIGHBOUR:
        return (
            f"The {subject} would have fitted, but a neighbour has the room: {amount} is held by "
            "another process, or by this one's own contexts and modules."
        )
    if verdict.cause != UNKNOWN:
        return ""
    if verdict.missing == THE_END:
        return (
            f"The cause is unknown: {what} grew steadily, by {amount}. This may be a leak, or data "
            "being loaded, and the report doesn't show whether the growth would end."
        )
    if verdict.missing == STACKS:
        return (
            "The cause is unknown: the peak was built up from many blocks, and the report lacks "
            "the history of their stacks. They may be a model's, one step's, or kept by mistake."
        )
    return (
        "The cause is unknown: there seemed to be room, and the driver doesn't say why it refused."
    )


def _gaps(verdict: Verdict) -> str:
    shortage = verdict.shortage or Shortage()
    if shortage.beside_tensors > shortage.stranded + shortage.padding:
        return (
            f"{size(shortage.beside_tensors)} of PyTorch's cache lay in gaps between live tensors"
        )
    if shortage.padding > shortage.stranded:
        return f"rounding each block up to a page wasted {size(shortage.padding)}"
    return f"{size(shortage.stranded)} lay in gaps between live blocks, which can't move"


def where(verdict: Verdict, report: Report, sites: Sites) -> list[str]:
    """The line behind the cause, with its text, and what lies around it."""
    stack, held = main_stack(verdict.stacks, sites)
    if not (site := sites.by_stack(stack) if stack else ()):
        return []
    if verdict.cause == SIZE:
        lines = [f"The largest part with a stack, {size(held)}, is from {name_of(site)}."]
    else:
        lines = [f"Most of that is from {name_of(site)}."]
    lines += filter(None, [source.line_at(site, report.started)])
    call = sites.at_model_call(stack)
    if verdict.cause != SIZE and call and call[0] != site[0]:
        lines.append(f"The model is called by {call[0]}.")
        lines += filter(None, [source.line_at(call, report.started)])
    if beneath := sites.beneath(stack)[:MOST_LIBRARY_FRAMES]:
        lines.append(f"Beneath that line, the memory is made in {beneath[0]},")
        lines += [f"called from {place}," for place in beneath[1:]]
        lines[-1] = lines[-1][:-1] + "."
    return lines
