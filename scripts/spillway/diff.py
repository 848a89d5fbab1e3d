"""`spillway diff`: says what grew from one report to another."""

from __future__ import annotations

import argparse
from typing import NamedTuple

from . import terminal
from .findings import Finding
from .report_file import Held, Report, read_report
from .sites import Site, Sites, name_of
from .text import change, size


class Growth(NamedTuple):
    lasting: int
    in_use: int
    blocks: int
    requests: int
    site: Site


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway diff",
        description="Say what grew from one report to another, the most first.",
    )
    parser.add_argument("old", metavar="OLD", help="the earlier report")
    parser.add_argument("new", metavar="NEW", help="the later report")
    terminal.add_table_options(parser)
    options = parser.parse_args(arguments)
    old, new = read_report(options.old), read_report(options.new)

    sites = Sites([old, new], options.binaries)
    comparable = bool(new.sites) and (
        bool(old.sites) or not any(each.requests for each in old.devices)
    )
    grown = _site_growth(old, new, sites) if comparable else []
    terminal.line(f"Old: {old.summary}")
    terminal.line(f"New: {new.summary}")
    terminal.paragraphs([_verdict(old, new, grown, comparable)])

    rows = [
        (
            [change(each.lasting), change(each.in_use), f"{each.blocks:+,}", f"{each.requests:+,}"],
            each.site,
        )
        for each in grown
    ]
    shown = terminal.site_table(["Lasting", "In use", "Live", "Requests"], rows, options)
    for title, before, after in zip(["Memory", "Pool", "Stream"], _figures(old), _figures(new)):
        pairs = {name: (before.get(name, 0), after.get(name, 0)) for name in before | after}
        changed = sorted(
            (was - now, name, was, now) for name, (was, now) in pairs.items() if was != now
        )
        terminal.table(
            [title, "Change", "Old", "New"],
            [[name, change(now - was), size(was), size(now)] for _, name, was, now in changed],
        )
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
        return max(new.in_use - max(old.peak, old.in_use), 0)
    return grown * kept // requests


def _site_growth(old: Report, new: Report, sites: Sites) -> list[Growth]:
    before, after = sites.held([old]), sites.held([new])
    grown = []
    for site in before | after:
        was, now = before.get(site, Held()), after.get(site, Held())
        in_use = now.in_use - was.in_use
        # The counts of two processes say nothing of what one of them freed.
        lasting = lasting_growth(was, now) if old.process == new.process else max(in_use, 0)
        if in_use:
            grown.append(
                Growth(lasting, in_use, now.blocks - was.blocks, now.requests - was.requests, site)
            )
    return sorted(grown, reverse=True)


def _verdict(old: Report, new: Report, grown: list[Growth], comparable: bool) -> Finding:
    details = []
    if old.process != new.process:
        details.append("The reports are of different processes.")
    elif new.seconds < old.seconds:
        details.append("NEW is the earlier report, so growth shows here as shrinking.")
    if not comparable:
        details.append("With SPILLWAY_STACKS=16 for both reports, this would name call sites.")
        before, after = old.total("in_use"), new.total("in_use")
        return Finding(f"Live bytes went from {size(before)} to {size(after)}.", details)
    if not grown or not grown[0].lasting:
        return Finding("No call site shows lasting growth.", details)
    return Finding(
        f"The most growth, {size(grown[0].lasting)}, is from {name_of(grown[0].site)}.", details
    )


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
    return [memory, pools, streams]
