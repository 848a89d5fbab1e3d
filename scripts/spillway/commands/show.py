"""`spillway show`: prints the verdict on a run, and then its tables."""

from __future__ import annotations

import argparse
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median_low

from ..analysis.sites import NO_RANGE, Sites
from ..analysis.verdict import Judgement, judge
from ..errors import CommandError
from ..model.report import (
    GAUGES,
    LAYERS,
    PINNED,
    TENSORS,
    Call,
    Device,
    Pool,
    Report,
    Stream,
    summed,
)
from ..readers.report_set import by_process, final_report_after, read_each
from ..render import as_json, holder_words, ranks, terminal, verdict_words
from ..render.findings import further_findings
from ..render.site_rows import site_tables, title_of
from ..render.verdict_words import Finding
from ..text import change, counted, size

MEMORY = {
    "in_use": "in use",
    "reserved": "reserved on the device",
    "spilled": "spilled to the host",
    "idle": "cached in idle pages",
    "stranded": "stranded between slices",
    "native": "async, array and virtual",
    "native_cached": "cached in async pools",
    "outside": "used outside the pools",
    "free": "free on the device",
    "leaked": "leaked",
}
ONLY_IF_ANY = {"idle", "stranded", "native", "native_cached"}


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    reports, failures = read_each(options.reports)
    is_job = bool(reports) and (options.merge or (not options.each and ranks.are_one_job(reports)))
    if is_job:
        series = [[report] for report in ranks.latest_of_each(reports)]
    else:
        series = [[report] for report in reports] if options.each else by_process(reports)
    latest = [each[-1] for each in series]
    sites, judgements = Sites(latest, options), [judge(report) for report in latest]
    if options.json and reports:
        as_json.print_document(as_json.of_show(series, judgements, is_job, sites, options))
    elif is_job:
        _show_job(judgements, sites, options)
    else:
        for index, (each, judgement) in enumerate(zip(series, judgements)):
            print(end="\n" if index else "")
            _show_process(each, judgement, sites, options)
    if failures:
        raise CommandError(*failures)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spillway show",
        description="Print the verdict on a run, which says why it needed its memory, and then "
        "its tables. The reports of one job's ranks are merged. Several reports of one process "
        "are shown as a trend.",
    )
    parser.add_argument(
        "reports",
        nargs="+",
        metavar="REPORT",
        help="This is a report, a folder of reports, or a memory snapshot that PyTorch wrote.",
    )
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        "--each",
        action="store_true",
        help="Print each report by itself, even those of one job's ranks.",
    )
    how.add_argument(
        "--merge",
        action="store_true",
        help="Merge the reports, even if they don't come from one job.",
    )
    parser.add_argument(
        "--by",
        choices=["line", "range"],
        default="line",
        help="Group memory by the line that allocated it (the default), or by NVTX range.",
    )
    parser.add_argument(
        "--layer",
        choices=LAYERS,
        help="List all the call sites of one kind of memory: PyTorch's tensors, the device's "
        "allocations, or pinned host memory.",
    )
    terminal.add_table_options(parser)
    return parser


def _show_process(
    series: Sequence[Report], judgement: Judgement, sites: Sites, options: argparse.Namespace
) -> None:
    """What the program's author can act on comes first, and the allocator's own tables last."""
    report = judgement.report
    terminal.line(report.command)
    terminal.line(report.summary)
    if final := final_report_after(report):
        terminal.line(f"The job went on. For the whole run: spillway show {shlex.quote(final)}")
    terminal.paragraphs(verdict_words.paragraphs(judgement.verdict, report, sites))
    if not report.devices:
        print("\nThe program allocated no device memory through Spillway.")
    terminal.table(*holder_words.table(report, options.top), words=2)
    terminal.paragraphs(_show_sites([judgement], sites, options))
    terminal.paragraphs(further_findings(judgement, sites))
    if len(series) > 1:
        _show_trend(series, options.top)
    for device in report.devices:
        _show_tensors(device)
    if pinned := report.pinned:
        row = [pinned.title, f"{pinned.requests:,}", *map(size, [pinned.in_use, pinned.peak])]
        terminal.table(["Host", "Requests", "Now", "Peak"], [row])
    for device in report.devices:
        if not report.is_snapshot:
            _show_device(device)
        _show_calls([device])
        _show_streams(((str(name), stream) for name, stream in device.streams), options.top)
        _show_pools([device])


def _show_trend(series: Sequence[Report], top: int) -> None:
    """Of a long series, evenly spaced reports from the first to the last."""
    count = min(max(top, 2), len(series))
    chosen = [series[at * (len(series) - 1) // (count - 1)] for at in range(count)]
    layer = series[-1].main_layer
    live = [sum(each.in_use for each in report.layers(layer)) for report in chosen]
    rows = [
        [
            f"{report.reason} after {report.seconds:.1f} s",
            size(now),
            change(now - before),
            *(size(report.total(name)) for name in ("reserved", "spilled")),
        ]
        for report, now, before in zip(chosen, live, [live[0], *live])
    ]
    in_use = "Tensors" if layer == TENSORS else "In use"
    terminal.table(["Report", in_use, "Change", "Reserved", "Spilled"], rows)
    terminal.count_the_rest(len(series), count, "report")


def _show_tensors(device: Device) -> None:
    if device.tensors and (cache := device.tensor_cache):
        rows = [
            ["live tensors", size(device.tensors.in_use), size(device.tensors.peak)],
            ["cached, and free to go", size(cache.cached), ""],
            ["fragmented between tensors", size(cache.fragmented), ""],
        ]
        terminal.table([f"PyTorch's cache on device {device.ordinal}", "Now", "Peak"], rows)


def _spread(label: str, values: list[int]) -> list[str]:
    return [label, *map(size, [min(values), median_low(values), max(values), sum(values)])]


def _show_job(judgements: Sequence[Judgement], sites: Sites, options: argparse.Namespace) -> None:
    reports = [each.report for each in judgements]
    terminal.line(reports[0].command)
    terminal.line(ranks.summary(reports))
    terminal.paragraphs(
        ranks.job_verdict(judgements, sites) + ranks.job_findings(judgements, sites)
    )
    terminal.paragraphs(_show_sites(judgements, sites, options))
    rows = []
    for name, label in MEMORY.items():
        field = f"{name}_peak" if name in GAUGES else name
        values = [report.total(field) for report in reports]
        if name not in ONLY_IF_ANY or any(values):
            rows.append(_spread(label + ", peak" * (field != name), values))
    for layer, label in (TENSORS, "PyTorch's tensors, peak"), (PINNED, "pinned on the host, peak"):
        if any(values := [sum(each.peak for each in report.layers(layer)) for report in reports]):
            rows.append(_spread(label, values))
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
    terminal.count_the_rest(len(reports), options.top, "rank")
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


def _show_streams(streams: Iterable[tuple[str, Stream]], top: int) -> None:
    rows = [
        [name, f"{each.requests:,}", f"{each.blocks:,}", size(each.in_use), size(each.peak)]
        for name, each in sorted(streams, key=lambda pair: -pair[1].peak)
    ]
    terminal.table(["Stream", "Requests", "Live", "In use", "Peak"], rows[:top])
    terminal.count_the_rest(len(rows), top, "stream")


def _show_sites(
    judgements: Sequence[Judgement], sites: Sites, options: argparse.Namespace
) -> list[Finding]:
    """Returns the notes that go with the table."""
    shown, started = [], min(each.report.started for each in judgements)
    for table in site_tables(judgements, sites, options):
        columns = {"at_peak": "At peak", "in_use": "In use", "leaked": "Leaked"}
        if table.layer == TENSORS:
            del columns["leaked"]
        if table.grows:
            columns = {"grown": "Grown"} | columns
        rows = [
            (
                [
                    *(size(getattr(held, field)) for field in columns),
                    f"{held.blocks:,}",
                    f"{held.requests:,}",
                ],
                site,
            )
            for site, held in table.rows
        ]
        header = [*columns.values(), "Live", "Requests", title_of(table.layer, options.by)]
        shown += terminal.site_table(header, rows, options, started)
    notes = [f"{note}." for note in sites.notes(shown)]
    if options.by == "range" and all(site == (NO_RANGE,) for site in shown):
        notes.append("There are no NVTX ranges here. They are recorded with `--stacks`.")
    return [Finding(note) for note in notes]
