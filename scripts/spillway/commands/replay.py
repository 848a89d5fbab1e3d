"""`spillway replay`: what each pool policy would have held for a trace. It needs no GPU."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import library, text
from ..errors import CommandError
from ..progress import Progress
from ..readers import trace
from ..render import as_json, terminal

POLICIES = ("adaptive", "exclusive", "off", "mapped")
SETTINGS = ("SPILLWAY_HEADROOM", "SPILLWAY_INITIAL_POOL_SIZE", "SPILLWAY_RELEASE_THRESHOLD")
GRANULE = 2 << 20
USUAL_DEVICE = 80 << 30
LARGEST_DEVICE = 1 << 56

# The mapped pool cuts a block into many segments, and its time grows with the square of their
# number. The other pools take no longer for a large block than for a small one.
MOST_LIVE_FOR_MAPPED = 1 << 40


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    _apply_settings(vars(options))
    recorded = trace.read(options.trace)
    wanted = list(POLICIES)
    if recorded.peak_live > MOST_LIVE_FOR_MAPPED:
        wanted.remove("mapped")
        most = text.size(MOST_LIVE_FOR_MAPPED)
        recorded.note(f"the mapped pool is left out, as more than {most} is live at the peak", 0)
    for note in recorded.notes():
        print(f"spillway: {text.printable(options.trace)}: {note}", file=sys.stderr)

    device = options.device_size or max(USUAL_DEVICE, _in_granules(recorded.peak_live * 3 // 2))
    device = min(device, LARGEST_DEVICE)
    # The library works without Python's lock, so each core takes a policy at a time.
    cores = len(os.sched_getaffinity(0))
    with Progress("replaying each policy") as progress, ThreadPoolExecutor(cores) as threads:
        tried = {each: threads.submit(_try_policy, each, recorded, device) for each in wanted}
        policies = {each: tried[each].result() for each in progress.over(wanted)}
    answers = {
        "requests": recorded.requests,
        "bytes_in_use_peak": recorded.peak_live,
        "bytes_total": device,
        "policies": policies,
    }
    if options.json:
        as_json.print_document(answers)
    elif recorded.requests == 0:
        print("The trace has no requests.")
    else:
        _print_table(answers)


def smallest_device(fits: Callable[[int], bool], peak_live: int, held: int = 0) -> int | None:
    """By bisection, to 0.2% or one granule. None if nothing is enough.

    What was `held` on a roomy device is usually enough, so it is tried only if nothing less is.
    """
    too_small = _in_granules(peak_live) - GRANULE
    enough = _in_granules(max(held, peak_live) if held else peak_live * 5 // 4)
    is_tried = False
    while True:
        while (held or is_tried) and enough - too_small > max(GRANULE, peak_live // 500):
            middle = (too_small + enough) // 2 // GRANULE * GRANULE
            if fits(middle):
                enough, is_tried = middle, True
            else:
                too_small = middle
        if is_tried:
            return enough
        if not (is_tried := fits(enough)):
            if enough > LARGEST_DEVICE:
                return None
            too_small, enough, held = enough, 2 * enough, 0


def _in_granules(count: int) -> int:
    return -(-count // GRANULE) * GRANULE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spillway replay",
        description="Replay a recorded run with each value of SPILLWAY_POOL except async. For "
        "each, show how much memory the pool would hold, how much would spill, and the "
        "smallest device on which nothing would spill. This needs no GPU.",
    )
    parser.add_argument(
        "trace",
        metavar="TRACE",
        help="Replay this file, which is a trace from SPILLWAY_TRACE, an RMM log or a PyTorch "
        "memory snapshot. Use - to read stdin.",
    )
    parser.add_argument(
        "--device-size",
        type=_device_size,
        metavar="SIZE",
        help="Simulate a device of this size, such as 24G (default: 80G, or 1.5 times the live "
        "bytes at the peak if that is more).",
    )
    terminal.add_json_option(parser)
    for setting in library.settings_table():
        if setting.variable in SETTINGS:
            setting.add_option_to(parser)
    return parser


def _device_size(value: str) -> int:
    if not (count := library.parse_size(value)):
        raise argparse.ArgumentTypeError(f"{value!r} isn't a size such as 24G")
    return count


def _apply_settings(options: dict[str, Any]) -> None:
    """The library reads them from the environment, where no others may disturb it."""
    for variable in [name for name in os.environ if name.startswith("SPILLWAY_")]:
        if variable not in SETTINGS:
            del os.environ[variable]
    os.environ.update({name: options[name] for name in SETTINGS if options[name] is not None})
    if problems := library.settings_problems():
        raise CommandError(*problems)


def _try_policy(policy: str, recorded: trace.Trace, device: int) -> dict[str, Any]:
    answer = library.what_if(recorded.steps, policy, device, may_spill=True)
    return {
        "spills": not answer.fits,
        "bytes_spilled_peak": answer.peak_spilled,
        "bytes_reserved_peak": answer.peak_held if answer.fits else None,
        "driver_allocs": answer.driver_allocs if answer.fits else None,
        "smallest_device": _smallest_for(policy, recorded, answer),
    }


def _smallest_for(policy: str, recorded: trace.Trace, answer: library.WhatIf) -> int | None:
    # With no pool and no headroom to keep, a run holds the same on any device that it fits.
    if policy == "off" and answer.fits and "SPILLWAY_HEADROOM" not in os.environ:
        return max(int(answer.peak_held), GRANULE)
    return smallest_device(
        lambda size: library.what_if(recorded.steps, policy, size).fits,
        recorded.peak_live,
        held=answer.peak_held if answer.fits else 0,
    )


def _print_table(answers: dict[str, Any]) -> None:
    requests, live = answers["requests"], answers["bytes_in_use_peak"]

    def beside_live(count: int | None, otherwise: str) -> list[str]:
        return [otherwise, ""] if count is None else [text.size(count), f"{count / live:.2f}"]

    rows = []
    for policy, figures in answers["policies"].items():
        calls = figures["driver_allocs"]
        rows.append(
            [
                policy,
                *beside_live(
                    figures["bytes_reserved_peak"],
                    f"spills {text.size(figures['bytes_spilled_peak'])}",
                ),
                *(["", ""] if calls is None else [f"{calls:,}", f"{calls / requests:.2%}"]),
                *beside_live(figures["smallest_device"], "none"),
            ]
        )
    header = ["pool", "peak held", "/ live", "driver allocs", "share", "smallest device", "/ live"]
    print(
        f"{text.counted(requests, 'request')}, with {text.size(live)} live at the peak, "
        f"on a device of {text.size(answers['bytes_total'])}"
    )
    terminal.table(header, rows)
