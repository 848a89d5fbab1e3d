"""`spillway show`: prints reports as tables."""

from __future__ import annotations

import argparse
import shlex
import textwrap

from .errors import CommandError
from .report import Record, read_report
from .text import counted, printable, size, table


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="spillway show", description="Print reports as tables.")
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="a JSON report")
    failures: list[str] = []
    separator = ""
    for file in parser.parse_args(arguments).reports:
        try:
            print(separator + "\n".join(_report_lines(read_report(file))))
            separator = "\n"
        except CommandError as error:
            failures += error.args
    if failures:
        raise CommandError(*failures)


def _report_lines(report: Record) -> list[str]:
    process = report.record("process")
    rank = f", rank {process.count('rank')}" if process.has("rank") else ""
    lines = [
        printable(shlex.join(process.texts("command"))),
        printable(
            f"pid {process.count('pid')} on {process.text('host')}{rank}; "
            f"{report.text('reason')} report after {process.seconds('seconds'):.1f} s"
        ),
    ]
    devices = report.records("devices")
    if not devices:
        lines += ["", "The program allocated no device memory through Spillway."]
    for device in devices:
        ordinal = device.count("ordinal")
        streams = [each for each in report.records("streams") if each.count("device") == ordinal]
        for part in _device_lines(device), _pool_lines(device), _stream_lines(streams):
            lines += ["", *part] if part else []
    for event in report.records("events"):
        sentence = f"At {event.seconds('seconds'):.1f} s, {event.text('message')}."
        lines += ["", *textwrap.wrap(printable(sentence), 88)]
    return lines


def _device_lines(device: Record) -> list[str]:
    def now_and_peak(label: str, field: str) -> list[str]:
        return [label, size(device.count(field)), size(device.count(f"{field}_peak"))]

    def now(label: str, field: str) -> list[str]:
        return [label, size(device.count(field)), ""]

    requests = device.count("requests")
    driver_allocs = device.count("driver_allocs")
    share = f" ({driver_allocs / requests:.1%})" if requests else ""
    refusals = device.count("refusals") if device.has("refusals") else 0
    native = device.has("bytes_native") and device.count("bytes_native")
    return [
        printable(
            f"Device {device.count('ordinal')}: {device.text('name')}, "
            f"{size(device.count('bytes_total'))}, spill tier {device.text('spill_tier')}"
        ),
        f"  {counted(requests, 'request')}, {counted(driver_allocs, 'driver allocation')}{share}, "
        f"{refusals:,} refused",
        "",
        *table(
            ["Memory", "Now", "Peak"],
            [
                now_and_peak("in use", "bytes_in_use"),
                now_and_peak("reserved on the device", "bytes_reserved"),
                now_and_peak("spilled to the host", "bytes_spilled"),
                *([now("async, array and virtual", "bytes_native")] if native else []),
                now("used outside the pools", "bytes_outside"),
                now("free on the device", "bytes_free"),
                now("leaked", "bytes_leaked"),
            ],
        ),
    ]


def _pool_lines(device: Record) -> list[str]:
    pools = device.record("pools")
    rows = []
    for name in pools.names():
        pool = pools.record(name)
        usage = pool.record("usage")
        if pool.count("pages_peak") or usage.count("number_allocs"):
            sizes = (usage.count(f"bytes_{what}") for what in ("in_use", "padding", "reserved"))
            rows.append(
                [
                    name,
                    f"{usage.count('number_allocs'):,}",
                    *map(size, sizes),
                    f"{pool.count('pages'):,}",
                    f"{pool.count('pages_peak'):,}",
                    size(pool.count("largest_alloc")),
                ]
            )
    header = ["Pool", "Live", "In use", "Padding", "Reserved", "Pages", "Peak pages", "Largest"]
    return table(header, rows) if rows else []


def _stream_lines(streams: list[Record]) -> list[str]:
    def total(stream: Record, field: str) -> int:
        pools = stream.record("pools")
        return sum(pools.record(name).record("usage").count(field) for name in pools.names())

    rows = [
        [
            f"{stream.text('kind')} {stream.count('id')} ({stream.text('name')})",
            f"{stream.count('requests'):,}",
            f"{total(stream, 'number_allocs'):,}",
            size(total(stream, "bytes_in_use")),
            size(stream.count("bytes_in_use_peak")),
        ]
        for stream in sorted(streams, key=lambda stream: -stream.count("bytes_in_use_peak"))
    ]
    return table(["Stream", "Requests", "Live", "In use", "Peak"], rows) if rows else []
