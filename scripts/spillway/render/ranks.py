"""The reports of a job's many processes, taken together."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from ..analysis.growth import LEAK
from ..analysis.sites import Sites, name_of
from ..analysis.verdict import NONE, Judgement, urgency
from ..model.report import DEVICE, Held, Layer, Report
from ..text import counted, size
from . import verdict_words
from .findings import explained, sentence
from .verdict_words import Finding

# The figures in which a rank can stand out, and the sites' figure that accounts for each.
MEASURES = [
    ("in_use_peak", "in use at its peak", "at_peak"),
    ("leaked", "leaked", "leaked"),
    ("outside", "held outside its pools", None),
]


def latest_of_each(reports: Sequence[Report]) -> list[Report]:
    """In the order of their ranks. A launcher that only started CUDA, as torchrun does, is none."""
    latest = {report.process: report for report in sorted(reports, key=lambda each: each.seconds)}
    processes = list(latest.values())
    if any(each.rank is not None for each in processes):
        processes = [each for each in processes if each.rank is not None or each.devices]
    return sorted(processes, key=lambda report: (report.rank or 0, report.process))


def are_one_job(reports: Sequence[Report]) -> bool:
    """Several processes that each have a rank of their own, or that one launcher started."""
    processes = latest_of_each(reports)
    ranks, runs = {each.rank for each in processes}, {each.run for each in processes}
    ranked = None not in ranks and len(ranks) == len(processes)
    return len(processes) > 1 and (ranked or (len(runs) == 1 and "" not in runs))


def layers_of(reports: Sequence[Report], name: str) -> list[Layer]:
    return [layer for report in reports for layer in report.layers(name)]


def missing(ranks: Sequence[Report]) -> list[range]:
    """Without the job's size from its launcher, only gaps below the highest rank show."""
    present = sorted({report.rank for report in ranks if report.rank is not None})
    ends = [*present, max(report.ranks or 0 for report in ranks)] if present else []
    gaps = (range(before + 1, end) for before, end in zip([-1, *present], ends))
    return [gap for gap in gaps if gap.start < gap.stop]


def name_the_missing(gaps: Sequence[range]) -> str:
    names = [f"{gap.start}" + f"-{gap.stop - 1}" * (gap.stop - gap.start > 1) for gap in gaps]
    is_one = sum(gap.stop - gap.start for gap in gaps) == 1
    more = f" and {len(names) - 10} more" * (len(names) > 10)
    return f"there is no report of rank{'' if is_one else 's'} {', '.join(names[:10])}{more}"


def summary(ranks: Sequence[Report]) -> str:
    hosts = counted(len({report.host for report in ranks}), "host")
    lacking = sum(gap.stop - gap.start for gap in missing(ranks))
    of_all = f"{len(ranks):,} of {len(ranks) + lacking:,} ranks"
    who = of_all if lacking else counted(len(ranks), "rank")
    return f"{who} on {hosts}, using the latest report of each"


def job_verdict(judgements: Sequence[Judgement], sites: Sites) -> list[Finding]:
    """That of the rank in the worst state."""
    report, verdict, _ = max(judgements, key=lambda each: urgency(each.verdict))
    alike = sum(each.verdict.cause == verdict.cause for each in judgements) - 1
    others = []
    if alike and verdict.cause != NONE:
        others = [f"The cause is the same on {counted(alike, 'other rank')}."]
    paragraphs = verdict_words.paragraphs(verdict, report, sites)
    return [Finding(f"The verdict below is for {report.label}.", others), *paragraphs] * bool(
        paragraphs
    )


def job_findings(judgements: Sequence[Judgement], sites: Sites) -> list[Finding]:
    ranks = [each.report for each in judgements]
    found = [each for measure in MEASURES for each in _outlier(ranks, sites, *measure)]
    found = found or [Finding("No rank stands out from the others.")]
    if gaps := missing(ranks):
        why = "A rank writes no report if it is killed outright, or never starts CUDA."
        found.insert(0, Finding(sentence(name_the_missing(gaps)), [why]))
    for kind, what in ("oom", "ran out of memory"), ("spill", "spilled"):
        events = [(report, each) for report in ranks for each in report.events if each.kind == kind]
        if events:
            report, event = min(events, key=lambda pair: pair[0].started + pair[1].seconds)
            first = explained(event, sites)
            count = counted(len({each.process for each, _ in events}), "rank")
            found.append(
                Finding(
                    f"{count} {what}. The first was {report.label}:", [first.text, *first.details]
                )
            )
    found += _leaks(judgements, sites)
    signals = Counter(report.ended_by for report in ranks if report.reason == "term")
    found += [Finding(f"{name} ended {counted(ended, 'rank')}.") for name, ended in signals.items()]
    notes = dict.fromkeys(itertools.chain.from_iterable(report.notes for report in ranks))
    return found + [Finding(sentence(note)) for note in notes]


def _leaks(judgements: Sequence[Judgement], sites: Sites) -> Iterator[Finding]:
    leaks = [
        (report, layer, growth)
        for report, _, growths in judgements
        for layer, growth in growths
        if growth.verdict == LEAK
    ]
    if leaks:
        report, layer, growth = max(leaks, key=lambda each: each[2].bytes)
        count = counted(len({each.process for each, _, _ in leaks}), "rank")
        details = [f"There, {layer.title} grew by {size(growth.bytes)}."]
        if stack := verdict_words.main_stack(growth.stacks, sites)[0]:
            details.append(f"Most of that is from {name_of(sites.by_stack(stack))}.")
        yield Finding(f"Memory leaks on {count}, and most on {report.label}.", details)


def _outlier(
    ranks: Sequence[Report], sites: Sites, field: str, meaning: str, of_sites: str | None
) -> Iterator[Finding]:
    """It exceeds the others' median by a fifth, by 1 MiB, and by five median deviations."""
    worst, *others = sorted(ranks, key=lambda report: -report.total(field))
    if not others:
        return
    values = [report.total(field) for report in others]
    usual = int(median(values))
    bar = usual + max(usual / 5, 1 << 20, 5 * median(abs(value - usual) for value in values))
    if worst.total(field) <= bar:
        return
    details = []
    layer = worst.main_layer if of_sites == "at_peak" else DEVICE
    if of_sites and (its_own := sites.held(worst.layers(layer))):
        theirs = sites.held(layers_of(others, layer))
        excess = {
            site: getattr(held, of_sites)
            - getattr(theirs.get(site, Held()), of_sites) // len(others)
            for site, held in its_own.items()
        }
        site = max(excess, key=excess.__getitem__)
        details.append(f"{size(max(excess[site], 0))} of the difference is from {name_of(site)}.")
    if also := [report.label for report in others if report.total(field) > bar]:
        details.append(
            f"Also above the rest: {', '.join(also[:3])}"
            + f" and {len(also) - 3} more" * (len(also) > 3)
            + "."
        )
    yield Finding(
        f"The outlier is {worst.label}: {size(worst.total(field))} {meaning}, where the others' "
        f"median is {size(usual)}.",
        details,
    )
