"""`make bench`: Spillway beside its peers. docs/performance.md explains the figures."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

import measure
import placement
import reporting
import scaling
import speeds
import switches
import tensors
import workloads
from measure import (
    ASYNC,
    CUB,
    DEFERRED,
    HOOKED_ASYNC,
    INSTANT,
    NO_POOL,
    PAGE_SOURCES,
    RMM,
    SPILLWAY,
)
from spillway.errors import CommandError
from spillway.readers.trace import Trace
from spillway.render import terminal
from spillway.render.terminal import positive

USUAL_TRACES = Path(__file__).resolve().parents[3] / "shared" / "traces"
NEVER_IDLE = "Spillway, device never idle"

# Each measure's heading, and the format of its figures.
MEASURES = {
    "nanoseconds": ("Host ns, allocate and free", ".0f"),
    "time": ("Host time / RMM's", ".2f"),
    "throughput": ("Two threads' throughput / RMM's", ".1f"),
    "held": ("Held / peak live", ".3f"),
    "smallest": ("Smallest device / peak live", ".3f"),
    "driver": ("Driver allocations / requests", ".2%"),
    "tight": ("The same on a device of 1.15 x", ".2%"),
    "calling": ("Requests that make a driver call", ".2%"),
    "calls": ("Driver calls for 100 requests", ".1f"),
}

# For each measure, allocator and trace.
Figures = dict[str, dict[str, dict[str, Any]]]


def add(figures: Figures, key: str, trace_name: str, by_allocator: dict[str, Any]) -> None:
    for allocator, value in by_allocator.items():
        figures.setdefault(key, {}).setdefault(allocator, {})[trace_name] = value


def add_times(figures: Figures, name: str, times: dict[str, float]) -> None:
    add(figures, "nanoseconds", name, times)
    add(figures, "time", name, {each: time / times[RMM.name] for each, time in times.items()})


def on_the_simulator(traces: dict[str, Trace], rounds: int) -> Figures:
    figures: Figures = {}
    for name, trace in traces.items():
        print(f"bench: {name}", file=sys.stderr)
        contenders = [SPILLWAY, RMM, DEFERRED, *PAGE_SOURCES, CUB, NO_POOL, ASYNC, HOOKED_ASYNC]
        add_times(figures, name, measure.nanoseconds(contenders, trace, INSTANT, 1, rounds))
        times = measure.nanoseconds([SPILLWAY, RMM, CUB], trace, INSTANT, 2, rounds)
        add(
            figures,
            "throughput",
            name,
            {each: times[RMM.name] / time for each, time in times.items()},
        )
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # These are counts, so they can share.
            counts = {
                each.name: pool.submit(measure.memory, each, trace)
                for each in (NO_POOL, SPILLWAY, *PAGE_SOURCES, RMM, CUB)
            }
            counts[NEVER_IDLE] = pool.submit(
                measure.memory, SPILLWAY, trace, measure.NO_CONTEXT_EVENTS
            )
        for allocator, count in counts.items():
            for key, value in count.result().items():
                add(figures, key, name, {allocator: value})
    return figures


def on_the_installed_driver(traces: dict[str, Trace], free_bytes: int) -> Figures:
    """Its calls are slow, so this takes the start of each trace that fits, for about a minute."""
    figures: Figures = {}
    deadline = time.monotonic() + 60
    for name, whole in traces.items():
        trace = workloads.shortened(whole, 1500)
        if trace.peak_live * 4 > free_bytes or time.monotonic() > deadline:
            print(f"bench: {name} is left out, for its size or for time", file=sys.stderr)
            continue
        contenders = [SPILLWAY, NO_POOL, DEFERRED, *PAGE_SOURCES, RMM, ASYNC, CUB]
        add_times(figures, name, measure.nanoseconds(contenders, trace, measure.INSTALLED, 1, 1))
    return figures


def summary(values: dict[str, Any], key: str) -> str:
    """The geometric mean, and the worst trace. One that didn't fit is counted apart."""
    known = [value for value in values.values() if value is not None]
    missing = f", {len(values) - len(known)} don't fit" if len(known) < len(values) else ""
    if not known:
        return "none fits"
    style, worst = MEASURES[key][1], min(known) if key == "throughput" else max(known)
    return f"{geometric_mean(known):{style}} ({worst:{style}}){missing}"


def print_tables(title: str, figures: Figures) -> None:
    ours = {key: figures[key][SPILLWAY.name] for key in figures}
    rows = [
        [
            name,
            *(
                "spills" if each[name] is None else f"{each[name]:{MEASURES[key][1]}}"
                for key, each in ours.items()
            ),
        ]
        for name in ours["time"]
    ]
    print(title)
    terminal.table(["Spillway, by trace", *ours], rows)
    for key, by_allocator in figures.items():
        rows = [[name, summary(values, key)] for name, values in by_allocator.items()]
        terminal.table([f"{key}: {MEASURES[key][0]}", "geometric mean (worst)"], rows)


def print_the_async_hooks(times: dict[str, dict[str, float]]) -> None:
    added = [time - times[ASYNC.name][name] for name, time in times[HOOKED_ASYNC.name].items()]
    print(
        f"\nThe hooks add {mean(added):.0f} ns to an async allocate and free, and "
        f"{max(added):.0f} ns on the worst trace."
    )


def print_the_extremes(rounds: int) -> None:
    crowds = {order: measure.crowd(order, rounds) for order in ("newest", "oldest", "any")}
    rows = [
        [order, f"{each['ratio']:.1f}", f"{each['to_rmm']:.2f}", f"{each['host_bytes']}"]
        for order, each in crowds.items()
    ]
    header = ["time / a thousand's", "time / RMM's", "host bytes a block"]
    terminal.table(["A million live blocks, replacing", *header], rows)
    added = measure.start_up_milliseconds(rounds)
    print(f"\nA process that never uses CUDA takes {added:.2f} ms longer.")


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=__doc__)
    result.add_argument("traces", nargs="*", type=Path, help="files, or folders of *.csv* files")
    result.add_argument("--generated", action="store_true", help="use seeded workloads, not traces")
    result.add_argument(
        "--rounds",
        type=positive,
        default=5,
        metavar="N",
        help="turns for each time (default: 5)",
    )
    result.add_argument(
        "--ranks",
        type=positive,
        default=256,
        metavar="N",
        help="reports for `spillway show` to merge (default: 256)",
    )
    result.add_argument("--chart", type=Path, help="where to draw the chart")
    result.add_argument("--json", type=Path, help="where to write each trace's figures")
    result.add_argument(
        "--installed-driver",
        type=int,
        metavar="FREE_BYTES",
        help="time a real GPU, with this much free",
    )
    return result


def main() -> None:
    options = parser().parse_args()
    if options.ranks < 2:
        raise CommandError("--ranks must be 2 or more")
    paths = options.traces or [USUAL_TRACES] * USUAL_TRACES.is_dir()
    traces = workloads.recorded(paths) if paths and not options.generated else workloads.generated()
    if not traces or not all(trace.requests for trace in traces.values()):
        raise CommandError("there is no trace, or one has no requests")

    if options.installed_driver is None:
        title = "Host-side figures on a simulated driver, not a GPU's"
        figures = on_the_simulator(traces, options.rounds)
        print_tables(title, figures)
        print_the_async_hooks(figures["nanoseconds"])
        print_the_extremes(options.rounds)
        scaling.print_table(options.rounds)
        placement.print_launches(options.rounds)
        switches.print_table(options.rounds)
        speeds.print_for_bench(is_brief=options.rounds == 1)
        more = [*tensors.events(options.rounds), *tensors.watching(options.rounds)]
        if options.rounds > 1:
            more += tensors.under_pytorch(options.rounds)
        reporting.print_table(options.rounds, options.ranks, more)
    else:
        title = "Times on the installed driver, with no kernel running"
        if not (figures := on_the_installed_driver(traces, options.installed_driver)):
            raise CommandError("no trace fits the device")
        print_tables(title, figures)

    if options.json:
        options.json.write_text(json.dumps(figures, indent=1) + "\n")
    if options.chart:
        from chart import draw  # A GPU's machine needn't have matplotlib.

        shown = [key for key in ("time", "throughput", "held", "smallest") if key in figures]
        panels = {
            MEASURES[key][0]: {
                name: list(filter(None, each.values())) for name, each in figures[key].items()
            }
            for key in shown
        }
        draw(panels, title, options.chart)
        print(f"The chart is in {options.chart}")


if __name__ == "__main__":
    try:
        main()
    except (CommandError, measure.Refused, speeds.JobFailed) as error:
        sys.exit(f"bench: {error}")
