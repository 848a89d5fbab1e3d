"""`spillway check`: holds reports to budgets, for CI."""

from __future__ import annotations

import argparse
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import library
from ..analysis.growth import GROWING, Growth
from ..analysis.sites import Site, Sites, add_naming_options, name_of
from ..analysis.verdict import Judgement, judge
from ..errors import CommandError
from ..model import caches
from ..model.report import TENSORS, Layer, Report
from ..model.stacks import is_recorded
from ..readers.report_set import by_process, read_all
from ..render import as_json, ranks, terminal
from ..render.advice import STACKS_HINT
from ..render.verdict_words import Finding
from ..text import counted, size

MEASURES = {"peak": "in use at the peak", "leaked": "leaked", "spilled": "spilled at the peak"}
MOST_LISTED = 10


class Budget(NamedTuple):
    measure: str
    bytes: int
    source: str  # the option that set it


class Figure(NamedTuple):
    """One measure of one device, or of a process's pinned memory."""

    bytes: int
    report: Report
    layers: list[tuple[Layer, Growth]]  # The last is the one that it is a figure of.


class Breach(NamedTuple):
    budget: Budget
    figure: Figure
    site: Site | None


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    budgets = _budgets(options)
    judgements = _latest(options.reports)
    reports = [each.report for each in judgements]
    is_a_set = len(options.reports) > 1 or os.path.isdir(options.reports[0])
    if is_a_set and not options.allow_missing_ranks and (gaps := ranks.missing(reports)):
        raise CommandError(
            f"{ranks.name_the_missing(gaps)}; pass --allow-missing-ranks to check only the ranks "
            "that have a report"
        )

    beyond = [
        (budget, figure)
        for budget in budgets
        for figure in sorted(_figures(budget.measure, judgements), key=lambda each: -each.bytes)
        if figure.bytes > budget.bytes
    ]
    if not beyond:  # A breach is certain whatever came later, and a pass isn't.
        _require_evidence(budgets, judgements)
    sites = Sites(list({id(each.report): each.report for _, each in beyond}.values()), options)
    breaches = [Breach(*each, _site_of(each[0].measure, each[1], sites)) for each in beyond]
    if options.json:
        as_json.print_document(_document(budgets, reports, breaches))
    else:
        _print(budgets, judgements, breaches)
    if breaches:
        raise CommandError(status=1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spillway check",
        description="Check each device of each process against memory budgets. If you give no "
        "budget, the check is that nothing leaked.",
        epilog="The exit status is 0 if every budget was kept, and 1 if a budget was exceeded. It "
        "is 2 if the input is bad, or if the reports can't show whether the budgets were "
        "kept.",
    )
    parser.add_argument(
        "reports",
        nargs="+",
        metavar="REPORT",
        help="Check this report, or the reports in this folder.",
    )
    for measure, meaning in MEASURES.items():
        parser.add_argument(
            f"--max-{measure}",
            type=library.size_option,
            metavar="SIZE",
            help=f"Fail if the bytes {meaning} exceed this size.",
        )
    parser.add_argument(
        "--baseline",
        metavar="REPORT",
        help="Also use the figures of this earlier report, or folder of reports, as budgets.",
    )
    parser.add_argument(
        "--tolerance",
        type=_percentage,
        default=5,
        metavar="PERCENT",
        help="Allow a figure to exceed the baseline's by this percentage (default: 5).",
    )
    parser.add_argument(
        "--allow-missing-ranks",
        action="store_true",
        help="Let a job pass even if some of its ranks have no report.",
    )
    add_naming_options(parser)
    terminal.add_json_option(parser)
    return parser


def _percentage(word: str) -> float:
    if not (number := re.fullmatch(r"\s*(\d{1,6}(\.\d+)?)\s*%?\s*", word, re.ASCII)):
        raise argparse.ArgumentTypeError(f"{word!r} isn't a percentage such as 5")
    return float(number[1])


def _budgets(options: argparse.Namespace) -> list[Budget]:
    budgets = [
        Budget(measure, most, f"--max-{measure}")
        for measure in MEASURES
        if (most := getattr(options, f"max_{measure}")) is not None
    ]
    if options.baseline is not None:
        # A budget that is given outright takes the place of the baseline's.
        rest = [
            Budget(each, 0, "--baseline")
            for each in MEASURES
            if getattr(options, f"max_{each}") is None
        ]
        baseline = _latest([options.baseline])
        _require_endings(rest, baseline)
        for budget in rest:
            usual = max((each.bytes for each in _figures(budget.measure, baseline)), default=0)
            budgets.append(budget._replace(bytes=usual + int(usual * options.tolerance / 100)))
    return budgets or [Budget("leaked", 0, "--max-leaked")]


def _latest(names: Sequence[str]) -> list[Judgement]:
    return [judge(series[-1]) for series in by_process(read_all(names))]


def _require_endings(budgets: Sequence[Budget], judgements: Sequence[Judgement]) -> None:
    """A snapshot of PyTorch's is never of an end, but its peak is all that its user can mean."""
    for report, _, _ in judgements:
        measures = [each.measure for each in budgets]
        measures = [each for each in measures if not (report.is_snapshot and each == "peak")]
        if measures and not report.ended_by:
            raise CommandError(
                f"{report.file} is the latest report of its process, but was written before the "
                f"process ended, so it can't show what was {MEASURES[measures[0]]}; the process "
                "may have been killed, or may still be running"
            )


def _require_evidence(budgets: Sequence[Budget], judgements: Sequence[Judgement]) -> None:
    _require_endings(budgets, judgements)
    for budget in (each for each in budgets if each.measure == "leaked"):
        for report, _, growths in judgements:
            for layer, growth in growths:
                if growth.is_of_a_cache and growth.bytes > budget.bytes:
                    raise CommandError(
                        f"{report.file} can't show what leaked: the cache of "
                        f"{' or '.join(report.frameworks)} grew by {size(growth.bytes)} until the "
                        "process ended, and Spillway can't see how much of that cached "
                        f"{layer.title} was in use"
                    )


def _unfreed(layer: Layer, report: Report) -> int:
    """A signal leaves no time to free, so what is live then counts, unless a framework holds it."""
    if layer.name == TENSORS:
        return 0
    return layer.leaked + (layer.in_use - layer.cache) * (report.reason == "term")


def _leaked(layer: Layer, growth: Growth, report: Report) -> int:
    """A framework holds its model to the end, so under one only growth shows a leak."""
    has_grown = bool(report.ended_by) and not growth.is_of_a_cache
    return max(_unfreed(layer, report), growth.bytes * has_grown)


def _figures(measure: str, judgements: Sequence[Judgement]) -> Iterator[Figure]:
    for report, _, growths in judgements:
        for device in report.devices:
            layers = [each for each in growths if each[0].device == device.ordinal]
            figures = {
                "peak": device.bytes["in_use_peak"],
                "spilled": device.bytes["spilled_peak"],
                "leaked": sum(_leaked(*each, report) for each in layers),
            }
            yield Figure(figures[measure], report, layers)
        if report.pinned and measure == "leaked":
            yield Figure(_leaked(*growths[-1], report), report, growths[-1:])


def _site_of(measure: str, figure: Figure, sites: Sites) -> Site | None:
    """The one that accounts for the most of it."""
    shares: Counter[Site] = Counter()
    for layer, growth in figure.layers:
        if measure == "leaked" and growth.bytes > _unfreed(layer, figure.report):
            for stack, grown in growth.stacks:
                shares[sites.by_line(stack)] += grown
            continue
        for stack, held in layer.sites:
            is_cache = layer.cache and caches.is_of_a_cache(stack, layer.name)
            if is_recorded(stack) and (
                not is_cache or (measure != "leaked" and len(figure.layers) == 1)
            ):
                is_live = figure.report.reason == "term" and layer.name != TENSORS
                unfreed = held.leaked + held.in_use * is_live
                shares[sites.by_line(stack)] += unfreed if measure == "leaked" else held.at_peak
    return max(+shares, key=shares.__getitem__, default=None)


def _print(budgets: list[Budget], judgements: list[Judgement], breaches: list[Breach]) -> None:
    checked = counted(len(judgements), "process", "processes")
    print(f"{'Failed' if breaches else 'Passed'}: checked {checked}.")
    rows = []
    for measure, most, source in budgets:
        worst = max((each.bytes for each in _figures(measure, judgements)), default=0)
        rows.append(
            [MEASURES[measure], size(worst), size(most), source, "FAILED" if worst > most else "ok"]
        )
    terminal.table(["Figure", "Worst", "Budget", "From", ""], rows)
    terminal.paragraphs([_explained(each) for each in breaches[:MOST_LISTED]])
    if len(breaches) > MOST_LISTED:
        print(f"\nand {len(breaches) - MOST_LISTED:,} more; --json lists them all")


def _explained(breach: Breach) -> Finding:
    (measure, most, source), (found, report, layers), site = breach
    details = [STACKS_HINT if site is None else f"The largest part is from {name_of(site)}."]
    growths = [growth for _, growth in layers if growth.bytes and measure == "leaked"]
    if any(growth.verdict == GROWING for growth in growths):
        details.append(
            "The memory was still growing, and nothing shows that the job was only loading data."
        )
    if measure == "leaked" and report.reason == "term" and not report.frameworks:
        details.append(
            f"{report.ended_by} ended the process, so the memory that was still allocated then "
            "counts as leaked."
        )
    layer = layers[-1][0]
    if growths and not _unfreed(layer, report):
        layer = max(layers, key=lambda each: each[1].bytes)[0]
    amount = size(found) if size(found) != size(most) else f"{found:,} bytes"
    return Finding(
        f"{report.label}: {amount} of {layer.title} "
        f"{'was ' * (measure == 'peak')}{MEASURES[measure]}, which exceeds the budget of "
        f"{size(most)} from {source}.",
        details,
    )


def _document(
    budgets: list[Budget], reports: list[Report], breaches: list[Breach]
) -> as_json.Object:
    def of_budget(budget: Budget) -> as_json.Object:
        return {"measure": budget.measure, "bytes_allowed": budget.bytes, "option": budget.source}

    return {
        "ok": not breaches,
        "reports": [report.file for report in reports],
        "budgets": [of_budget(each) for each in budgets],
        "breaches": [
            of_budget(budget)
            | {"bytes": figure.bytes, "file": figure.report.file, "rank": figure.report.rank}
            | {"device": figure.layers[-1][0].device, "frames": as_json.of_site(site or ())}
            for budget, figure, site in breaches
        ],
    }
