"""What one report amounts to, in words. The library has judged each shortage as it happened."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..analysis import source
from ..analysis.sites import Sites, name_of
from ..model import caches
from ..model.report import DEVICE, PINNED, TENSORS, Device, Event, Layer, Report, Traffic
from ..text import counted, size

SHOW_NAMES_IT = "`spillway show` names the line that grows"
STACKS_HINT = "Run it with `spillway run --stacks 32` to see the call sites."


class Finding(NamedTuple):
    text: str
    details: Sequence[str] = ()


def sentence(clause: str) -> str:
    """The library's lines are clauses. Those that start with a command keep their case."""
    return (clause if clause.startswith("nvidia") else clause[:1].upper() + clause[1:]) + "."


def findings(report: Report, sites: Sites) -> list[Finding]:
    found = [verdict(layer, report, sites) for layer in layers_to_judge(report)]
    found += [explained(event, sites) for event in report.events if event.kind != "refusal"]
    if refusals := [event for event in report.events if event.kind == "refusal"]:
        last = explained(refusals[-1], sites)
        found.append(
            Finding("Further requests were refused. The last:", [last.text, *last.details])
        )
    if report.reason == "term":
        found.append(Finding(f"{report.ended_by} ended the process after {report.seconds:.1f} s."))
    for device in report.devices:
        found += _of_device(device, report, sites)
    if report.host_peak > sum(device.bytes["spilled_peak"] for device in report.devices):
        found.append(
            Finding(
                f"Spills held up to {size(report.host_peak)} of the host's memory, which is more "
                "than was spilled at any one time.",
                ["Managed memory keeps its pages on the host after it has moved to the device."],
            )
        )
    if report.pinned:
        found += _never_freed(report.pinned, sites)
    return found + [Finding(sentence(note)) for note in report.notes]


def layers_to_judge(report: Report) -> list[Layer]:
    """Those that grow, and the main one of a program whose user may wonder whether it does."""
    in_doubt = bool(report.events) or report.reason != "exit" or report.main_layer == TENSORS
    return [
        layer
        for layer in report.layers()
        if (
            layer.growth.verdict and in_doubt
            if layer.name == report.main_layer and not layer.growth.bytes
            else layer.growth.bytes and not _is_pytorchs_cache_growing(layer, report)
        )
    ]


def _is_pytorchs_cache_growing(layer: Layer, report: Report) -> bool:
    """That only follows from its tensors, which have a verdict of their own."""
    if layer.name != DEVICE or report.main_layer != TENSORS:
        return False
    stack = layer.growth.stack
    return caches.is_of_a_cache(stack, DEVICE) if stack else 2 * layer.cache > layer.in_use


def verdict(layer: Layer, report: Report, sites: Sites) -> Finding:
    kind, grown, stack = layer.growth
    if kind == "level":
        return Finding(f"No growth: {layer.title} stayed level over the last half of the run.")
    if kind == "too_short":
        return Finding(
            f"The run is too short to tell a leak from the size of its {layer.title}.",
            ["Run it for 20 steps or more, and show the last report."],
        )
    grew = f"{layer.title} grew steadily, by {size(grown)} over the last half of the run"
    details = []
    if stack:
        details.append(f"Most of that is from {name_of(sites.by_stack(stack))}.")
        details += filter(None, [source.line_at(sites.by_stack(stack), report.started)])
    if kind != "leak":
        step = "Run it twice as long" + ("" if stack else ", with `spillway run --stacks 32`")
        step += ". A leak goes on, and loading doesn't."
        return Finding(f"This may be a leak, or data being loaded: {grew}.", [*details, step])
    if not stack:
        step = STACKS_HINT
    elif layer.name == TENSORS:
        step = "Find what keeps those tensors, such as a list. Keep `.item()` or `.cpu()` instead."
    else:
        step = "Free what that line allocates, or reuse it."
    return Finding(f"This is a leak: {grew}.", [*details, step])


def _never_freed(layer: Layer, sites: Sites) -> Iterator[Finding]:
    if layer.leaked:
        held = sites.held([layer])
        details = [STACKS_HINT]
        if held:
            worst = max(held, key=lambda site: held[site].leaked)
            details = [f"{size(held[worst].leaked)} of it came from {name_of(worst)}."]
        where = "of pinned host memory" if layer.name == PINNED else f"on device {layer.device}"
        yield Finding(f"{size(layer.leaked)} {where} was never freed.", details)


def explained(event: Event, sites: Sites) -> Finding:
    # Whoever reads this has already taken the advice to run `show`.
    details = [sentence(line) for line in event.explanation if line != SHOW_NAMES_IT]
    if event.kind == "spill" and event.cause == "size":
        details.append(
            "A search for the largest size that fits takes a spill for success. For that, "
            "SPILLWAY_SPILL=off or a resident window refuses instead."
        )
    if event.stack:
        details.append(f"The request came from {name_of(sites.by_stack(event.stack))}.")
    return Finding(f"At {event.seconds:.1f} s, {event.message}.", details)


def _how_to_close_gaps(device: Device) -> str:
    if "mapped" in device.pools and device.pools["mapped"].blocks:
        return "A persistent window or SPILLWAY_RULES keeps the blocks that last apart."
    return "SPILLWAY_POOL=mapped lets gaps go back."


def _cost_of_spilling(traffic: Traffic, it: str, sites: Sites) -> Finding:
    by_site: defaultdict[str, float] = defaultdict(float)
    for stack, share in traffic.sites:
        by_site[name_of(sites.by_stack(stack))] += share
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

    if device.traffic:
        yield _cost_of_spilling(device.traffic, it, sites)
    if figures["risen"] and not device.memory.growth.verdict:  # as earlier releases wrote it
        yield Finding(
            f"The least that was live on {it} has risen steadily, by {size(figures['risen'])}, as "
            "with a leak.",
            ["`spillway diff` of two reports names the call site."],
        )
    yield from _never_freed(device.memory, sites)
    if device.memory.cache and report.reason == "exit" and not device.tensors:
        whose = " or ".join(report.frameworks)
        text = (
            f"{size(device.memory.cache)} on {it} was still held at exit, as the cache of {whose}"
        )
        if device.memory.sites:
            yield Finding(f"{text}. That is no leak.")
        else:
            yield Finding(f"{text} is. Any leak beside it doesn't show.", [STACKS_HINT])
    cache = device.tensor_cache
    if (
        cache
        and not cache.is_expandable
        and cache.fragmented > max(cache.reserved / 4, figures["total"] / 50)
        and report.reason != "exit"
        and "fragmentation" not in causes
    ):
        yield Finding(
            f"{size(cache.fragmented)} of PyTorch's {size(cache.reserved)} on {it} is free, but in "
            "gaps between live tensors.",
            ["PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True lets it reuse such gaps."],
        )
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
