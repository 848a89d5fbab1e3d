"""`spillway diff`: says what grew from one report to another."""

from __future__ import annotations

import argparse
from collections import defaultdict
from typing import NamedTuple

from ..analysis.sites import Site, Sites, name_of
from ..model.report import DEVICE, LAYERS, Held, Report
from ..readers.report_file import read_report
from ..render import as_json, terminal
from ..render.site_rows import layers_to_list, title_of
from ..render.verdict_words import Finding
from ..text import change, size


class Growth(NamedTuple):
    lasting: int
    in_use: int
    blocks: int
    requests: int
    site: Site


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway diff",
        description="Show what grew between two reports, with the largest growth first.",
    )
    parser.add_argument("old", metavar="OLD", help="This is the earlier report.")
    parser.add_argument("new", metavar="NEW", help="This is the later report.")
    terminal.add_table_options(parser)
    options = parser.parse_args(arguments)
    old, new = read_report(options.old), read_report(options.new)

    sites = Sites([old, new], options)
    grown = {
        name: _site_growth(old, new, name, sites) for name in LAYERS if _has_sites(old, new, name)
    }
    verdict = _verdict(old, new, grown)
    if options.json:
        return as_json.print_document(_document(old, new, verdict, grown, options.top))
    terminal.line(f"Old: {old.summary}")
    terminal.line(f"New: {new.summary}")
    terminal.paragraphs([verdict])

    shown = []
    for layer, growths in grown.items():
        rows = [
            (
                [
                    change(each.lasting),
                    change(each.in_use),
                    f"{each.blocks:+,}",
                    f"{each.requests:+,}",
                ],
                each.site,
            )
            for each in growths
        ]
        header = ["Lasting", "In use", "Live", "Requests", title_of(layer)]
        shown += terminal.site_table(header, rows, options, new.started)
    for title, before, after in zip(["Memory", "Pool", "Stream"], _figures(old), _figures(new)):
        pairs = {name: (before.get(name, 0), after.get(name, 0)) for name in before | after}
        changed = sorted(
            (was - now, name, was, now) for name, (was, now) in pairs.items() if was != now
        )
        terminal.table(
            [title, "Change", "Old", "New"],
            [
                [name, change(now - was), size(was), size(now)]
                for _, name, was, now in changed[: options.top]
            ],
        )
        terminal.count_the_rest(len(changed), options.top, "row")
    terminal.paragraphs([Finding(f"{note}.") for note in [*sites.notes(shown), *new.notes]])


def lasting_growth(old: Held, new: Held) -> int:
    """A busy site may hold much at the instant of one report and nothing at that of the other."""
    grown, requests, kept = (
        new.in_use - old.in_use,
        new.requests - old.requests,
        new.blocks - old.blocks,
    )
    if grown <= 0 or kept >= requests:
        return max(grown, 0)
    if old.requests:
        return max(new.in_use - max(old.peak, old.in_use), min(grown, new.grown))
    return grown * kept // requests


def _has_sites(old: Report, new: Report, name: str) -> bool:
    before = old.layers(name)
    return any(each.sites for each in new.layers(name)) and (
        any(each.sites for each in before) or not any(each.requests for each in before)
    )


def _site_growth(old: Report, new: Report, layer: str, sites: Sites) -> list[Growth]:
    """Each stack is judged alone, so that a line's busy stack hides nothing of its leaking one."""
    listed = [layers_to_list([report], layer) for report in (old, new)]
    before, after = (sites.held(each, sites.by_stack) for each in listed)
    lines = {
        sites.by_stack(stack): sites.by_line(stack)
        for each in (*listed[0], *listed[1])
        for stack in each.sites.stacks
    }
    parts: defaultdict[Site, list[tuple[int, int, int, int]]] = defaultdict(list)
    for site in before | after:
        was, now = before.get(site, Held()), after.get(site, Held())
        in_use = now.in_use - was.in_use
        # The counts of two processes say nothing of what one of them freed.
        is_one_run = old.process == new.process and not new.is_snapshot
        lasting = lasting_growth(was, now) if is_one_run else max(in_use, 0)
        parts[lines[site]].append(
            (lasting, in_use, now.blocks - was.blocks, now.requests - was.requests)
        )
    grown = [Growth._make((*map(sum, zip(*rows)), site)) for site, rows in parts.items()]
    return sorted((each for each in grown if each.in_use), reverse=True)


def _verdict(old: Report, new: Report, grown: dict[str, list[Growth]]) -> Finding:
    details = []
    if old.process != new.process:
        details.append("The reports are of different processes.")
    elif new.seconds < old.seconds:
        details.append("NEW is the earlier report, so growth shows here as shrinking.")
    if not grown:
        details.append(
            "To see call sites here, record both reports with `spillway run --stacks 32`."
        )
        before, after = (
            sum(each.in_use for each in report.layers(new.main_layer)) for report in (old, new)
        )
        return Finding(f"Live bytes went from {size(before)} to {size(after)}.", details)
    most = max((each[0] for each in grown.values() if each), default=None)
    if most is None or not most.lasting:
        return Finding("No call site shows lasting growth.", details)
    return Finding(f"The most growth, {size(most.lasting)}, is from {name_of(most.site)}.", details)


def _document(
    old: Report, new: Report, verdict: Finding, grown: dict[str, list[Growth]], top: int
) -> as_json.Object:
    def of_growth(each: Growth) -> as_json.Object:
        return {
            "bytes_lasting": each.lasting,
            "bytes_in_use": each.in_use,
            "number_allocs": each.blocks,
            "requests": each.requests,
            "frames": as_json.of_site(each.site),
        }

    return {
        "old": as_json.of_report(old),
        "new": as_json.of_report(new),
        "sites": {name: [of_growth(each) for each in grown.get(name, [])[:top]] for name in LAYERS},
        "findings": as_json.of_findings([verdict]),
    }


def _figures(report: Report) -> list[dict[str, int]]:
    """The bytes of the devices, of their pools and of their streams, each by a name."""
    memory, pools, streams = {}, {}, {}
    for device in report.devices:
        on = f" on device {device.ordinal}"
        for name in "in_use", "in_use_peak", "reserved", "stranded", "spilled", "outside", "leaked":
            memory[name.replace("_peak", " at the peak").replace("_", " ") + on] = device.bytes[
                name
            ]
        pools.update({name + on: pool.in_use for name, pool in device.pools.items()})
        streams.update({f"{name}{on}": stream.in_use for name, stream in device.streams})
    for layer in report.layers():
        if layer.name != DEVICE:
            memory[layer.title] = layer.in_use
    return [memory, pools, streams]
