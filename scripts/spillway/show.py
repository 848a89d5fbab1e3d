"""`spillway show`: prints reports as tables and findings."""

from __future__ import annotations

import argparse
import gc
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median_low

from . import ranks, terminal
from .errors import CommandError
from .findings import Finding, findings
from .progress import Progress
from .report_file import GAUGES, Call, Device, Pool, Report, Stream, read_report, summed
from .sites import Sites
from .text import counted, size

MEMORY = {
    "in_use": "in use",
    "reserved": "reserved on the device",
    "spilled": "spilled to the host",
    "idle": "cached in idle pages",
    "stranded": "stranded between slices",
    "native": "async, array and virtual",
    "outside": "used outside the pools",
    "free": "free on the device",
    "leaked": "leaked",
}
ONLY_IF_ANY = {"idle", "stranded", "native"}


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    gc.disable()  # Its passes over the many reports already read would double the time.
    reports: list[Report] = []
    failures: list[str] = []
    with Progress("reading reports") as progress:
        for file in progress.over(options.reports):
            try:
                reports.append(read_report(file))
            except CommandError as error:
                failures += error.args
    if reports and (options.merge or (not options.each and ranks.are_one_job(reports))):
        reports = ranks.latest_of_each(reports)
        _show_job(reports, Sites(reports, options.binaries), options)
    else:
        sites = Sites(reports, options.binaries)
        for index, report in enumerate(reports):
            print(end="\n" if index else "")
            _show_report(report, sites, options)
    if failures:
        raise CommandError(*failures)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spillway show",
        description="Print reports as tables and findings. Those of one job's ranks are merged.",
    )
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="a JSON report")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--each", action="store_true", help="print each in turn, even a job's")
    how.add_argument("--merge", action="store_true", help="merge them, even if they aren't a job's")
    terminal.add_table_options(parser)
    return parser


def _show_report(report: Report, sites: Sites, options: argparse.Namespace) -> None:
    terminal.line(report.command)
    terminal.line(report.summary)
    if not report.devices:
        print("\nThe program allocated no device memory through Spillway.")
    for device in report.devices:
        _show_device(device)
        _show_calls([device])
        _show_pools([device])
        _show_streams((str(name), stream) for name, stream in device.streams)
    notes = _show_sites([report], sites, options)
    terminal.paragraphs(findings(report, sites) + notes)


def _show_job(reports: Sequence[Report], sites: Sites, options: argparse.Namespace) -> None:
    terminal.line(reports[0].command)
    terminal.line(ranks.summary(reports))
    rows = []
    for name, label in MEMORY.items():
        field = f"{name}_peak" if name in GAUGES else name
        values = [report.total(field) for report in reports]
        if name not in ONLY_IF_ANY or any(values):
            spread = min(values), median_low(values), max(values), sum(values)
            rows.append([label + ", peak" * (field != name), *map(size, spread)])
    terminal.table(["Memory of a rank", "Least", "Median", "Most", "All"], rows)

    fields = ["in_use_peak", "in_use", "spilled_peak", "outside", "leaked"]
    largest = sorted(reports, key=lambda report: -report.total("in_use_peak"))[: options.top]
    terminal.table(
        ["Largest ranks", "Report", "Peak", "In use", "Peak spilled", "Outside", "Leaked"],
        [
            [each.label, each.reason, *(size(each.total(name)) for name in fields)]
            for each in largest
        ],
    )
    devices = [device for report in reports for device in report.devices]
    _show_calls(devices)
    _show_pools(devices)
    # A CUDA stream's name is its handle, which differs from rank to rank.
    by_name: defaultdict[str, list[Stream]] = defaultdict(list)
    for name_of_stream, stream in (each for device in devices for each in device.streams):
        is_cuda = name_of_stream.kind == "cuda"
        by_name["CUDA streams" if is_cuda else f"threads named {name_of_stream.name}"].append(
            stream
        )
    _show_streams(((name, summed(parts, Stream)) for name, parts in by_name.items()), options.top)
    notes = _show_sites(reports, sites, options)
    terminal.paragraphs(ranks.job_findings(reports, sites) + notes)


def _show_device(device: Device) -> None:
    share = f" ({device.driver_allocs / device.requests:.1%})" if device.requests else ""
    print()
    terminal.line(
        f"Device {device.ordinal}: {device.name}, {size(device.bytes['total'])}, "
        f"spill tier {device.spill_tier}"
    )
    print(
        f"  {counted(device.requests, 'request')}, "
        f"{counted(device.driver_allocs, 'driver allocation')}{share}, {device.refusals:,} refused"
    )
    rows = []
    for name, label in MEMORY.items():
        peak = device.bytes.get(f"{name}_peak")
        if name not in ONLY_IF_ANY or device.bytes[name]:
            rows.append([label, size(device.bytes[name]), "" if peak is None else size(peak)])
    terminal.table(["Memory", "Now", "Peak"], rows)


def _show_calls(devices: Sequence[Device]) -> None:
    """Nothing for a program that uses `cuMemAlloc` alone."""
    rows = []
    for name in dict.fromkeys(name for device in devices for name in device.calls):
        call = summed((device.calls.get(name, Call()) for device in devices), Call)
        if call.requests:
            rows.append([name, f"{call.requests:,}", *map(size, call[1:])])
    if any(row[0] != "cuMemAlloc" for row in rows):
        terminal.table(["Call", "Requests", "In use", "Spilled", "Peak spilled"], rows)


def _show_pools(devices: Sequence[Device]) -> None:
    rows = []
    for name in dict.fromkeys(name for device in devices for name in device.pools):
        parts = [device.pools.get(name, Pool()) for device in devices]
        pool = summed(parts, Pool)
        if pool.pages_peak or pool.blocks:
            sizes = map(size, [pool.in_use, pool.padding, pool.reserved])
            largest = size(max(part.largest for part in parts))
            rows.append(
                [
                    name,
                    f"{pool.blocks:,}",
                    *sizes,
                    f"{pool.pages:,}",
                    f"{pool.pages_peak:,}",
                    largest,
                ]
            )
    header = ["Pool", "Live", "In use", "Padding", "Reserved", "Pages", "Peak pages", "Largest"]
    terminal.table(header, rows)


def _show_streams(streams: Iterable[tuple[str, Stream]], top: int | None = None) -> None:
    rows = [
        [name, f"{each.requests:,}", f"{each.blocks:,}", size(each.in_use), size(each.peak)]
        for name, each in sorted(streams, key=lambda pair: -pair[1].peak)[:top]
    ]
    terminal.table(["Stream", "Requests", "Live", "In use", "Peak"], rows)


def _show_sites(
    reports: Sequence[Report], sites: Sites, options: argparse.Namespace
) -> list[Finding]:
    """Returns the notes that go with the table."""
    ranked = sorted(
        sites.held(reports).items(),
        key=lambda pair: (-max(pair[1].in_use, pair[1].at_peak, pair[1].leaked), -pair[1].peak),
    )
    rows = [
        (
            [
                *map(size, [held.at_peak, held.in_use, held.leaked]),
                f"{held.blocks:,}",
                f"{held.requests:,}",
            ],
            site,
        )
        for site, held in ranked
    ]
    shown = terminal.site_table(["At peak", "In use", "Leaked", "Live", "Requests"], rows, options)
    return [Finding(f"{note}.") for note in sites.notes(shown)]
