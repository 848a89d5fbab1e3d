"""Measures the device memory of one test, with the meter in interpose/callers/test_meter.h."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from . import program
from .analysis import folding, roles, source
from .analysis.symbols import LABELS, Place, python_place
from .heap import find_holders
from .library import describe
from .model.report import Holder
from .model.stacks import Stack, python_frames_of
from .readers.report_file import frame_of
from .readers.report_json import Record
from .render import holder_words
from .text import size


class _Site(NamedTuple):
    stack: Stack
    live: int
    at_peak: int
    addresses: list[int]


class Usage:
    """What a test has allocated. PyTorch keeps cuBLAS's workspace for good, which isn't counted."""

    def __init__(self) -> None:
        reading = describe("read_meter", program.PROCESS)
        frames = [
            frame_of(Record(each, "the meter"), lambda _: "") for each in reading["frame_table"]
        ]
        sites = (
            _Site(
                tuple(frames[at] for at in each["stack"]),
                each["bytes_live"],
                each["bytes_at_peak"],
                each["addresses"],
            )
            for each in reading["sites"]
        )
        self._sites = [each for each in sites if not roles.is_of_a_workspace(each.stack)]
        self.peak = sum(each.at_peak for each in self._sites)
        self.leaked = sum(each.live for each in self._sites)
        self.spilled: int = reading["bytes_spilled"]

    def explain_peak(self) -> list[str]:
        return _largest_line([(each.stack, each.at_peak) for each in self._sites])

    def explain_leak(self, fixtures: Mapping[str, Any]) -> list[str]:
        """It searches the heap, so call it before the next test starts."""
        addresses = {address for each in self._sites for address in each.addresses}
        found = find_holders(enough_bytes=self.leaked, only_addresses=addresses, fixtures=fixtures)
        holders = holder_words.blamed([Holder(**each) for each in found[:3]])
        return _largest_line([(each.stack, each.live) for each in self._sites]) + holders


def _largest_line(stacks: list[tuple[Stack, int]]) -> list[str]:
    by_line: Counter[Place] = Counter()
    for stack, held in stacks:
        if own := python_frames_of(folding.frames_to_name(stack)):
            by_line[python_place(own[0])] += held
        elif any(frame.kind == "backward" for frame in stack):
            by_line[Place(LABELS["backward"], "", is_label=True)] += held
    if not any(by_line.values()):
        return []
    ((place, held),) = by_line.most_common(1)
    lines = [f"The largest part, {size(held)}, is from {place}.", source.line_at((place,), 0)]
    return list(filter(None, lines))


def restart() -> None:
    program.call("spillway_internal_restart_meter", None)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    program.call("spillway_internal_pause_meter", None, ctypes.c_bool(True))
    try:
        yield
    finally:
        program.call("spillway_internal_pause_meter", None, ctypes.c_bool(False))


def allow_spills(are_allowed: bool) -> None:
    """A user who has set SPILLWAY_SPILL has decided that for all tests."""
    are_forbidden = not (are_allowed or os.environ.get("SPILLWAY_SPILL", "").strip())
    program.call("spillway_internal_forbid_spills", None, ctypes.c_bool(are_forbidden))


def read() -> Usage:
    """Garbage in a reference cycle isn't a leak. It is collected only if something is left."""
    usage = Usage()
    return Usage() if usage.leaked and gc.collect() else usage


def release_cached_host_memory() -> None:
    """A later test that reused it would get more memory than the device has."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    program.trim()
