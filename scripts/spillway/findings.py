"""What one report amounts to, in words. The library has judged each shortage as it happened."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .report_file import Device, Event, Report, Traffic
from .sites import Sites, name_of
from .text import counted, size


class Finding(NamedTuple):
    text: str
    details: Sequence[str] = ()


def sentence(clause: str) -> str:
    """The library's lines are clauses. Those that start with a command keep their case."""
    return (clause if clause.startswith("nvidia") else clause[:1].upper() + clause[1:]) + "."


def findings(report: Report, sites: Sites) -> list[Finding]:
    found = [explained(event, sites) for event in report.events if event.kind != "refusal"]
    if refusals := [event for event in report.events if event.kind == "refusal"]:
        last = explained(refusals[-1], sites)
        found.append(
            Finding("Further requests were refused. The last:", [last.text, *last.details])
        )
    if report.reason == "term":
        found.append(Finding(f"{report.ended_by} ended the process after {report.seconds:.1f} s."))
    for device in report.devices:
        found += _of_device(device, report, sites)
    return found + [Finding(sentence(note)) for note in report.notes]


def explained(event: Event, sites: Sites) -> Finding:
    details = [sentence(line) for line in event.explanation]
    if event.stack:
        details.append(f"The request came from {name_of(sites.of_stack(event.stack))}.")
    return Finding(f"At {event.seconds:.1f} s, {event.message}.", details)


def _how_to_close_gaps(device: Device) -> str:
    if "mapped" in device.pools and device.pools["mapped"].blocks:
        return "A persistent window or SPILLWAY_RULES keeps the blocks that last apart."
    return "SPILLWAY_POOL=mapped lets gaps go back."


def _cost_of_spilling(traffic: Traffic, it: str, sites: Sites) -> Finding:
    by_site: defaultdict[str, float] = defaultdict(float)
    for stack, share in traffic.sites:
        by_site[name_of(sites.of_stack(stack))] += share
    hottest = sorted(by_site.items(), key=lambda each: -each[1])[:3]
    details = [f"{share:.1%} from {name}." for name, share in hottest if share]
    if traffic.by_use <= traffic.on_host / 2 and traffic.on_host >= 0.05:
        details.append(
            f"With `spillway run --placement use` it would be about {traffic.by_use:.0%}."
        )
    else:
        details.append(f"With the coldest memory there, it would be about {traffic.by_use:.0%}.")
    text = f"An estimated {traffic.on_host:.0%} of the bytes that {it} used lay on the host."
    return Finding(text, details)


def _of_device(device: Device, report: Report, sites: Sites) -> Iterator[Finding]:
    figures, it = device.bytes, f"device {device.ordinal}"
    causes = {event.cause for event in report.events if event.device == device.ordinal}
    held = sites.held([report], device.ordinal)
    stacks_hint = [] if held else ["SPILLWAY_STACKS=16 would name the call sites."]

    if device.traffic:
        yield _cost_of_spilling(device.traffic, it, sites)
    if risen := figures["risen"]:
        suspects = [site for site in held if held[site].in_use >= risen / 2]
        details = stacks_hint
        if suspect := max(suspects, key=lambda site: held[site].blocks, default=None):
            details = [
                f"Of the sites that hold enough, this has the most blocks: {name_of(suspect)}.",
                "`spillway diff` of two reports settles it.",
            ]
        text = (
            f"The least that was live on {it} has risen steadily, by {size(risen)}, as with a leak."
        )
        yield Finding(text, details)
    if leaked := figures["leaked"]:
        details = stacks_hint
        if worst := max(held, key=lambda site: held[site].leaked, default=None):
            details = [f"{size(held[worst].leaked)} of it came from {name_of(worst)}."]
        yield Finding(f"{size(leaked)} on {it} was never freed.", details)
    if (
        figures["stranded"] > max(figures["reserved"] / 4, figures["total"] / 50)
        and "fragmentation" not in causes
    ):
        blocks = sum(pool.blocks for pool in device.pools.values())
        yield Finding(
            f"{size(figures['stranded'])} of the {size(figures['reserved'])} reserved on {it} is "
            f"stranded between {counted(blocks, 'live block')}.",
            [_how_to_close_gaps(device)],
        )
    if brought := figures["brought_back"]:
        sent = figures["sent_back"]
        again = f", and {size(sent)} left again to make room" if sent else ""
        yield Finding(
            f"{size(brought)} of spilled memory came back to {it}{again}. "
            f"{size(figures['spilled']) if figures['spilled'] else 'Nothing'} is still spilled."
        )
    if figures["outside"] > figures["total"] / 4 and "neighbour" not in causes:
        yield Finding(
            f"{size(figures['outside'])} of {it} is held outside the pools, by another process or "
            "by this one's contexts, modules and graphs."
        )
