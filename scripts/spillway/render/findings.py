"""What a judged report amounts to, in words. The verdict comes first, and these add to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ..analysis.growth import GROWING, LEAK, LEVEL, Growth
from ..analysis.sites import Sites, name_of
from ..analysis.verdict import ACCUMULATION, NONE, SIZE, UNKNOWN, Judgement, Verdict
from ..model.report import PINNED, TENSORS, Device, Event, Layer, Report, Swaps, Traffic
from ..text import counted, size
from . import advice, verdict_words
from .advice import STACKS_HINT
from .verdict_words import Finding


def sentence(clause: str) -> str:
    """The library's lines are clauses."""
    return clause[:1].upper() + clause[1:] + "."


def further_findings(judgement: Judgement, sites: Sites) -> list[Finding]:
    report, verdict, _ = judgement
    found = [
        finding
        for layer, growth in growths_to_tell(judgement)
        if (finding := _of_growth(layer, growth, judgement, sites))
    ]
    found += [explained(event, sites) for event in report.events if event.kind != "refusal"]
    if refusals := [event for event in report.events if event.kind == "refusal"]:
        last = explained(refusals[-1], sites)
        found.append(
            Finding(
                "Further requests were refused. This was the last of them:",
                [last.text, *last.details],
            )
        )
    has_spilled = any(event.kind == "spill" for event in report.events)
    if verdict.cause == SIZE and has_spilled and not advice.llama_parts(verdict):
        found.append(
            Finding(
                "A batch-size finder expects an out-of-memory error. Under Spillway it gets none, "
                "and picks a batch that spills.",
                [
                    "To get the error during such a search, set SPILLWAY_SPILL=off or run the "
                    "search in a resident mode scope."
                ],
            )
        )
    if report.reason == "term":
        found.append(Finding(f"{report.ended_by} ended the process after {report.seconds:.1f} s."))
    for device in report.devices:
        found += _of_device(device, report, sites)
        if verdict.shortage is None or device is not verdict.device:
            found += _risks_on(device, report)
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


def all_findings(judgement: Judgement, sites: Sites) -> list[Finding]:
    leading = verdict_words.paragraphs(judgement.verdict, judgement.report, sites)
    return leading + further_findings(judgement, sites)


def growths_to_tell(judgement: Judgement) -> list[tuple[Layer, Growth]]:
    """Those that grow, and the main layer's for a program whose user may wonder whether it does."""
    report = judgement.report
    in_doubt = bool(report.events) or report.reason != "exit" or report.main_layer == TENSORS
    return [
        (layer, growth)
        for layer, growth in judgement.growths
        if growth.bytes
        or (in_doubt and layer.name == report.main_layer and layer.overall.history.stacks)
    ]


def _of_growth(layer: Layer, growth: Growth, judgement: Judgement, sites: Sites) -> Finding | None:
    """None where the verdict has said it, or says something more exact."""
    report, verdict, _ = judgement
    is_the_verdicts = layer is verdict.layer
    if is_the_verdicts and verdict.cause in (LEAK, ACCUMULATION, UNKNOWN):
        return None
    if is_the_verdicts and verdict.cause != NONE and growth.only_allocates:
        return None
    if growth.verdict == LEVEL:
        return Finding(f"No growth: {layer.title} stayed level towards the end of the run.")
    grew = f"{layer.title} grew steadily, by {size(growth.bytes)}"
    if growth.verdict == LEAK:
        text = f"{'This is' if verdict.cause == NONE else 'There is also'} a leak: {grew}."
    elif growth.verdict == GROWING and not (is_the_verdicts and verdict.shortage):
        text = f"This may be a leak, or data being loaded: {grew}."
    elif not report.ended_by and not report.is_snapshot and layer.in_use and verdict.cause == NONE:
        return Finding(f"The run is too short so far to tell whether its {layer.title} will grow.")
    else:
        return None
    leak = Verdict(LEAK, layer=layer, stacks=growth.stacks)
    return Finding(
        text, [*verdict_words.where(leak, report, sites), advice.to_keep_less(leak, report)]
    )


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
    details = [sentence(line) for line in event.explanation]
    if event.stack:
        details.append(f"The request came from {name_of(sites.by_stack(event.stack))}.")
    return Finding(f"At {event.seconds:.1f} s, {message_of(event)}.", details)


def message_of(event: Event) -> str:
    """Without the library's remark that the one request could have fitted, which the verdict on the
    whole run may contradict."""
    return event.message.partition("; it would have fitted")[0]


def _how_to_close_gaps(device: Device) -> str:
    if "mapped" in device.pools and device.pools["mapped"].blocks:
        return (
            "Keep long-lived blocks apart from the others, by allocating them in a persistent mode "
            "scope or with a persistent rule in SPILLWAY_RULES."
        )
    return "SPILLWAY_POOL=mapped returns the gaps to the driver."


def _cost_of_spilling(traffic: Traffic, it: str, sites: Sites) -> Finding:
    by_site: defaultdict[str, float] = defaultdict(float)
    for stack, share in traffic.sites:
        by_site[name_of(sites.by_stack(stack))] += share
    hottest = sorted(by_site.items(), key=lambda each: -each[1])[:3]
    details = [f"{share:.1%} from {name}." for name, share in hottest if share]
    if traffic.advises_use:
        details.append(
            f"With `spillway run --placement use` it would be about {traffic.by_use:.0%}."
        )
    else:
        details.append(
            "If only the least used memory were on the host, it would be about "
            f"{traffic.by_use:.0%}."
        )
    text = (
        f"An estimated {traffic.on_host:.0%} of the bytes that {it} accessed were in host memory."
    )
    return Finding(text, details)


def _effect_of_swaps(swaps: Swaps, it: str) -> Iterator[Finding]:
    if swaps.pace_before and swaps.pace_after:
        yield Finding(
            f"The job made {swaps.pace_before:,.0f} kernel launches a second on {it} before "
            f"Spillway moved the least used memory to the host, and {swaps.pace_after:,.0f} "
            "afterwards."
        )
    if swaps.trials_undone:
        yield Finding(
            f"Spillway undid {counted(swaps.trials_undone, 'trial')} of another placement on {it}, "
            "because the job slowed down."
        )


def _of_device(device: Device, report: Report, sites: Sites) -> Iterator[Finding]:
    figures, it = device.bytes, f"device {device.ordinal}"

    if device.traffic:
        yield _cost_of_spilling(device.traffic, it, sites)
    if device.swaps:
        yield from _effect_of_swaps(device.swaps, it)
    yield from _never_freed(device.memory, sites)
    if device.memory.cache and report.reason == "exit" and not device.tensors:
        whose = " or ".join(report.frameworks)
        text = f"{size(device.memory.cache)} on {it} was still held at exit"
        if device.memory.sites:
            yield Finding(f"{text}, as the cache of {whose}. That isn't a leak.")
        else:
            yield Finding(
                f"{text}, which is normal for the cache of {whose}. Without stacks, a leak can't "
                "be told apart from that cache.",
                [STACKS_HINT],
            )
    if brought := figures["brought_back"]:
        sent = figures["sent_back"]
        again = f", and {size(sent)} moved to the host again to make room" if sent else ""
        yield Finding(
            f"{size(brought)} of spilled memory came back to {it}{again}. "
            f"{size(figures['spilled']) if figures['spilled'] else 'Nothing'} is still spilled."
        )


def _risks_on(device: Device, report: Report) -> Iterator[Finding]:
    """For a device whose shortage, if it has had one, the verdict doesn't explain."""
    figures, it, cache = device.bytes, f"device {device.ordinal}", device.tensor_cache
    if (
        cache
        and not cache.is_expandable
        and cache.fragmented > max(cache.reserved / 4, figures["total"] / 50)
        and report.reason != "exit"
    ):
        yield Finding(
            f"{size(cache.fragmented)} of PyTorch's {size(cache.reserved)} on {it} is free, but in "
            "gaps between live tensors.",
            ["PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True lets it reuse such gaps."],
        )
    if figures["stranded"] > max(figures["reserved"] / 4, figures["total"] / 50):
        blocks = sum(pool.blocks for pool in device.pools.values())
        yield Finding(
            f"{size(figures['stranded'])} of the {size(figures['reserved'])} reserved on {it} is "
            f"stranded between {counted(blocks, 'live block')}.",
            [_how_to_close_gaps(device)],
        )
    if figures["outside"] > figures["total"] / 4:
        yield Finding(
            f"{size(figures['outside'])} of {it} is held outside the pools, by another process or "
            "by this process's contexts, modules and graphs."
        )
