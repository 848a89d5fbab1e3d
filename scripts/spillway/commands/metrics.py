"""`spillway metrics`: the figures of `top`, for Prometheus."""

from __future__ import annotations

import argparse
import re
import signal
import sys
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..errors import CommandError
from ..readers import live
from ..text import printable

LABELS = ["pid", "rank", "job", "device", "uuid"]

# By the field of `LiveDevice`: the name after "spillway_", and the meaning.
FIGURES = {
    "bytes_in_use": ("in_use_bytes", "Bytes that the program has allocated and not freed"),
    "bytes_in_use_peak": (
        "in_use_peak_bytes",
        "The most bytes that the program has had in use at once",
    ),
    "bytes_reserved": ("reserved_bytes", "Device memory that Spillway holds for the program"),
    "bytes_spilled": (
        "spilled_bytes",
        "Bytes of the program's memory that have spilled to the host",
    ),
    "bytes_spilled_peak": (
        "spilled_peak_bytes",
        "The most bytes that have been spilled to the host at once",
    ),
    "bytes_yielded": ("yielded_bytes", "Bytes moved to the host to make room for another process"),
    "bytes_tensors": ("tensor_bytes", "Bytes in PyTorch's live tensors"),
    "bytes_tensor_cache": (
        "tensor_cache_bytes",
        "Bytes that PyTorch's cache holds in addition to its live tensors",
    ),
    "busy": (
        "busy",
        "1 if the process has launched a kernel, copied or allocated in the last second",
    ),
    "bytes_limit": (
        "limit_bytes",
        "The process's device limit, or the device's size if it has no limit",
    ),
    "bytes_total": ("device_bytes", "The device's size"),
    "requests": ("requests_total", "Requests for device memory"),
    "refusals": ("refusals_total", "Requests that were refused"),
}


class RunningProcesses(Collector):
    """It keeps nothing between scrapes, so a process that has ended leaves no series."""

    def collect(self) -> Iterator[Metric]:
        processes = live.running()
        yield GaugeMetricFamily("spillway_processes", "Processes under Spillway", len(processes))
        info = GaugeMetricFamily(
            "spillway_process_info", "A process's command line", labels=[*LABELS[:3], "command"]
        )
        series = []
        for process in processes:
            who = [
                str(process.pid),
                "" if process.rank is None else str(process.rank),
                printable(process.job),
            ]
            info.add_metric([*who, printable(process.command)], 1)
            series += [
                ([*who, str(each.ordinal), printable(each.uuid)], each) for each in process.devices
            ]
        yield info
        for field, (name, meaning) in FIGURES.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"spillway_{name}", meaning, labels=LABELS)
            for labels, device in series:
                if (value := getattr(device, field)) is not None:
                    family.add_metric(labels, value)
            yield family


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway metrics",
        description="Print the memory figures of your processes that run under Spillway, in "
        "Prometheus's format.",
    )
    parser.add_argument(
        "--listen",
        type=_address,
        metavar="HOST:PORT",
        help="Serve the metrics over HTTP until Ctrl-C, at an address such as 127.0.0.1:9435 or "
        "[::1]:9435.",
    )
    options = parser.parse_args(arguments)
    registry = CollectorRegistry()
    registry.register(RunningProcesses())
    if options.listen is None:
        sys.stdout.buffer.write(generate_latest(registry))
        return
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # A scraper may hang up.
    host, port = options.listen
    try:
        server, thread = start_http_server(port, host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise CommandError(f"can't listen on {host}:{port}: {error}") from None
    print(f"Serving http://{printable(host)}:{server.server_port}/metrics", flush=True)
    thread.join()


def _address(word: str) -> tuple[str, int]:
    """The host is never left to a default, which would be every interface."""
    parts = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):(\d{1,5})", word.strip(), re.ASCII)
    if not parts or int(parts[2]) > 65535:
        raise argparse.ArgumentTypeError(f"{word!r} isn't a host and port such as 127.0.0.1:9435")
    return parts[1], int(parts[2])
