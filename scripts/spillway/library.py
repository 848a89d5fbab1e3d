"""Asks libspillway.so, so that settings and pool policies each exist once."""

from __future__ import annotations

import argparse
import ctypes
import functools
import json
from array import array
from typing import Any, NamedTuple

from .errors import CommandError
from .installation import LIBRARY

ROW_WORDS = 3
TOO_LARGE_A_TRACE = "this host has too little memory to replay the trace"


class Setting(NamedTuple):
    variable: str
    default: str
    accepts: str
    meaning: str

    @property
    def option(self) -> str:
        return "--" + self.variable.removeprefix("SPILLWAY_").lower().replace("_", "-")

    def add_option_to(self, parser: argparse.ArgumentParser) -> None:
        """The option's value is kept under the variable's name."""
        text = f"{self.meaning} Accepts {self.accepts}. ({self.variable}; default: {self.default})"
        parser.add_argument(
            self.option, dest=self.variable, metavar="VALUE", help=text.replace("%", "%%")
        )


def settings_table() -> list[Setting]:
    return [Setting(**row) for row in describe("settings")["settings"]]


def settings_problems() -> list[str]:
    """What the library would warn of in this process's environment."""
    return list(describe("settings")["problems"])


def parse_size(text: str, library: ctypes.CDLL | None = None) -> int | None:
    """None for a percentage, or for text that is no size."""
    parse, count = (library or load()).spillway_internal_size, ctypes.c_size_t()
    parse.restype = ctypes.c_bool
    return count.value if parse(text.encode(errors="replace"), ctypes.byref(count)) else None


def size_option(word: str) -> int:
    """The type of an option that takes a size."""
    if (count := parse_size(word)) is None:
        raise argparse.ArgumentTypeError(f"{word!r} isn't a size such as 24G")
    return count


class WhatIf(ctypes.Structure):
    _fields_ = (
        ("fits", ctypes.c_bool),
        ("peak_held", ctypes.c_size_t),
        ("driver_allocs", ctypes.c_uint64),
        ("peak_spilled", ctypes.c_size_t),
    )


def what_if(steps: array[int], pool: str, device_bytes: int, may_spill: bool = False) -> WhatIf:
    """Runs a trace's steps through the pools, with the environment's other settings."""
    ask, answer = load().spillway_internal_what_if, WhatIf()
    ask.restype = ctypes.c_bool
    if not ask(
        ctypes.c_void_p(steps.buffer_info()[0]),
        ctypes.c_size_t(len(steps) // 2),
        f"SPILLWAY_POOL={pool}".encode(),
        ctypes.c_size_t(device_bytes),
        ctypes.c_bool(may_spill),
        ctypes.byref(answer),
    ):
        raise CommandError(TOO_LARGE_A_TRACE, status=1)
    return answer


class Pairing(ctypes.Structure):
    """As in pools/replay/trace_rows.h: a row is a pointer, its bytes (0 for a free) and a line."""

    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("steps", "peak_live", "strays", "first_stray_line")),
        *((name, ctypes.c_uint64 * ROW_WORDS) for name in ("before", "again")),
    )


def read_usual_rows(text: bytes, offset: int, line: int, rows: array[int]) -> tuple[int, int]:
    """Fills `rows` from the start. Gives the offset and number of the first line that it left."""
    read, position = load().spillway_internal_read_usual_rows, ctypes.c_size_t(offset)
    read.restype = ctypes.c_size_t
    count = read(
        text,
        ctypes.byref(position),
        ctypes.c_size_t(len(text)),
        ctypes.c_uint64(line),
        ctypes.c_void_p(rows.buffer_info()[0]),
        ctypes.c_size_t(len(rows) // ROW_WORDS),
    )
    return position.value, line + count


def pair_rows(rows: array[int]) -> tuple[array[int], Pairing]:
    """The steps for `what_if`."""
    count = len(rows) // ROW_WORDS
    steps = array("Q", [0]) * (4 * (count - rows[1::ROW_WORDS].count(0)))
    pair, answer = load().spillway_internal_pair_rows, Pairing()
    pair.restype = ctypes.c_bool
    source, target = (ctypes.c_void_p(each.buffer_info()[0]) for each in (rows, steps))
    if not pair(source, ctypes.c_size_t(count), target, ctypes.byref(answer)):
        raise CommandError(TOO_LARGE_A_TRACE, status=1)
    return steps, answer


@functools.cache
def load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise CommandError(f"can't load the library: {error}") from None


def describe(subject: str, library: ctypes.CDLL | None = None) -> Any:
    ask = getattr(library or load(), f"spillway_internal_{subject}")
    ask.restype = ctypes.c_char_p
    if (text := ask()) is None:
        raise CommandError("this host is out of memory", status=1)
    return json.loads(text)
