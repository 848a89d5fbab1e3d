"""`spillway export`: converts a report to folded stacks, or to a trace for Perfetto."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from .errors import CommandError
from .output import write_output
from .report_file import Report, read_report
from .sites import OTHER_SITES, Sites, add_binaries_option, describe, name_of
from .text import printable

WEIGHTS = {"peak": "at_peak", "live": "in_use", "leaked": "leaked", "requests": "requests"}
SITES_AT_A_PEAK = 10


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway export", description="Convert a report for other tools."
    )
    parser.add_argument("report", metavar="REPORT", help="a JSON report")
    parser.add_argument(
        "--format",
        required=True,
        choices=["folded", "perfetto"],
        help="folded stacks for flame graph tools, or a JSON trace of the timeline",
    )
    parser.add_argument(
        "--weight",
        choices=WEIGHTS,
        default="peak",
        help="what a folded stack's number is (default: its bytes at the peak)",
    )
    parser.add_argument("-o", "--output", default="-", metavar="FILE", help="(default: stdout)")
    add_binaries_option(parser)
    options = parser.parse_args(arguments)

    report = read_report(options.report, pictures=options.format == "perfetto")
    sites = Sites([report], options.binaries)
    if options.format == "perfetto":
        text = json.dumps({"traceEvents": list(_trace_events(report, sites))}) + "\n"
    elif report.sites:
        text = "".join(sorted(_folded(report, sites, WEIGHTS[options.weight])))
    else:
        raise CommandError(
            f"{options.report} has no call sites; record them with SPILLWAY_STACKS=16"
        )
    write_output(text, options.output, [options.report])
    for note in [*sites.notes(sites.held([report])), *report.notes]:
        print(f"spillway: {printable(note)}", file=sys.stderr)


def _folded(report: Report, sites: Sites, field: str) -> Iterator[str]:
    """The format has no way to quote its separator."""
    for site, held in sites.held([report]).items():
        names = [printable(describe(place)).replace(";", r"\x3b") for place in reversed(site)]
        if weight := getattr(held, field):
            yield f"{';'.join(names) or OTHER_SITES} {weight}\n"


def _trace_events(report: Report, sites: Sites) -> Iterator[dict[str, Any]]:
    def event(phase: str, name: str, seconds: float, **arguments: object) -> dict[str, Any]:
        scope = {"s": "p"} if phase == "i" else {}
        where = {"pid": report.pid, "tid": report.pid, "ts": round(seconds * 1e6)}
        return {"ph": phase, "name": name, **where, **scope, "args": arguments}

    yield event("M", "process_name", 0) | {"args": {"name": printable(report.command)}}
    for device in report.devices:
        if not device.timeline:
            continue
        # A counter holds its value until the next, so a sample's goes where its stretch starts.
        ends = [sample.seconds for sample in device.timeline]
        starts = [ends[0], *ends]
        for start, sample in zip(starts, [*device.timeline, device.timeline[-1]]):
            figures = {
                "live": sample.in_use,
                "reserved": sample.reserved,
                "spilled": sample.spilled,
            }
            yield event("C", f"device {device.ordinal} bytes", start, **figures)
        start, peak = max(zip(starts, device.timeline), key=lambda pair: pair[1].in_use)
        held = sorted(
            sites.held([report], device.ordinal).items(), key=lambda pair: -pair[1].at_peak
        )
        top = [
            {"bytes": each.at_peak, "site": printable(name_of(site))}
            for site, each in held
            if each.at_peak
        ]
        yield event(
            "i",
            f"peak of device {device.ordinal}",
            start,
            bytes=peak.in_use,
            sites=top[:SITES_AT_A_PEAK],
        )
    for each in report.events:
        site = {"site": printable(name_of(sites.of_stack(each.stack)))} if each.stack else {}
        lines = [printable(line) for line in [each.message, *each.explanation]]
        yield event("i", printable(each.kind), each.seconds, explanation=lines, **site)
