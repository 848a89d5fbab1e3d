"""`spillway export`: converts a report to folded stacks, or to a trace for Perfetto."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from ..analysis.sites import NO_RANGE, OTHER_SITES, Site, Sites, add_naming_options, name_of
from ..errors import CommandError
from ..model.report import DEVICE, LAYERS, PINNED, Held, Layer, Report
from ..readers.report_file import read_report
from ..readers.report_set import stand_in_for
from ..render.output import write_output
from ..text import printable

WEIGHTS = {
    "peak": "at_peak",
    "live": "in_use",
    "leaked": "leaked",
    "grown": "grown",
    "requests": "requests",
}
SITES_AT_A_PEAK = 10


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway export", description="Convert a report for other tools."
    )
    parser.add_argument(
        "report", metavar="REPORT", help="Convert this report or PyTorch memory snapshot."
    )
    parser.add_argument(
        "--format",
        required=True,
        choices=["folded", "perfetto"],
        help="`folded` writes folded stacks for flame graph tools. `perfetto` writes the timeline "
        "as a JSON trace.",
    )
    parser.add_argument(
        "--weight",
        choices=WEIGHTS,
        default="peak",
        help="Choose the figure that each folded stack is weighted by (default: its bytes at the "
        "peak).",
    )
    parser.add_argument(
        "-o", "--output", default="-", metavar="FILE", help="Write to this file (default: stdout)."
    )
    parser.add_argument(
        "--layer",
        choices=LAYERS,
        help="Fold the stacks of this kind of memory (default: tensors if the report has any, "
        "otherwise device).",
    )
    add_naming_options(parser)
    options = parser.parse_args(arguments)

    report = read_report(stand_in_for(options.report), pictures=options.format == "perfetto")
    sites = Sites([report], options)
    # No tensor counts as leaked, so that weight is of the device's layer.
    layers = report.layers(
        options.layer or (DEVICE if options.weight == "leaked" else report.main_layer)
    )
    if options.format == "perfetto":
        text = json.dumps({"traceEvents": list(_trace_events(report, sites))}) + "\n"
    elif any(layer.sites for layer in layers):
        text = "".join(sorted(_folded(layers, sites, WEIGHTS[options.weight])))
    else:
        which = f" of the {options.layer} layer" if options.layer else ""
        raise CommandError(
            f"{options.report} has no call sites{which}; `spillway run --stacks 32` records them"
        )
    write_output(text, options.output, [options.report])
    for note in [*sites.notes(sites.held(layers, sites.by_stack)), *report.notes]:
        print(f"spillway: {printable(note)}", file=sys.stderr)


def _folded(layers: list[Layer], sites: Sites, field: str) -> Iterator[str]:
    """The format has no way to quote its separator."""
    for site, held in sites.held(layers, sites.by_path).items():
        names = [printable(str(place)).replace(";", r"\x3b") for place in reversed(site)]
        if weight := getattr(held, field):
            yield f"{';'.join(names) or OTHER_SITES} {weight}\n"


def _top_at_the_peak(held: dict[Site, Held], what: str) -> list[dict[str, object]]:
    ranked = sorted(held.items(), key=lambda pair: -pair[1].at_peak)[:SITES_AT_A_PEAK]
    return [
        {
            "bytes": each.at_peak,
            what: printable(" in ".join(map(str, site)) if what == "range" else name_of(site)),
        }
        for site, each in ranked
        if each.at_peak and site != (NO_RANGE,)
    ]


def _trace_events(report: Report, sites: Sites) -> Iterator[dict[str, Any]]:
    def event(phase: str, name: str, seconds: float, **arguments: object) -> dict[str, Any]:
        scope = {"s": "p"} if phase == "i" else {}
        where = {"pid": report.pid, "tid": report.pid, "ts": round(seconds * 1e6)}
        return {"ph": phase, "name": name, **where, **scope, "args": arguments}

    yield event("M", "process_name", 0) | {"args": {"name": printable(report.command)}}
    for layer in report.layers():
        if not layer.timeline:
            continue
        name = f"device {layer.device}" if layer.name == DEVICE else layer.title
        # A counter holds its value until the next, so a sample's goes where its stretch starts.
        ends = [sample.seconds for sample in layer.timeline]
        starts = [ends[0], *ends]
        for start, sample in zip(starts, [*layer.timeline, layer.timeline[-1]]):
            figures = {"live": sample.in_use}
            figures |= {"reserved": sample.reserved} if layer.name != PINNED else {}
            figures |= {"spilled": sample.spilled} if layer.name == DEVICE else {}
            yield event("C", f"{name} bytes", start, **figures)
        start, peak = max(zip(starts, layer.timeline), key=lambda pair: pair[1].in_use)
        yield event(
            "i",
            f"peak of {name}",
            start,
            bytes=peak.in_use,
            sites=_top_at_the_peak(sites.held([layer]), "site"),
            ranges=_top_at_the_peak(sites.held([layer], sites.by_range), "range"),
        )
    for each in report.events:
        site = {"site": printable(name_of(sites.by_stack(each.stack)))} if each.stack else {}
        lines = [printable(line) for line in [each.message, *each.explanation]]
        yield event("i", printable(each.kind), each.seconds, explanation=lines, **site)
