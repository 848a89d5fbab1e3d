"""Reads a trace: the CSV that SPILLWAY_TRACE and RMM's logging adaptor write."""

from __future__ import annotations

import csv
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import TextIO

from .errors import CommandError
from .progress import Progress
from .text import counted
from .text_file import open_text

COLUMNS = ("action", "pointer", "size")
LARGEST_REQUEST = 1 << 48
LONGEST_LINE = 1 << 16
MOST_LINES_BEFORE_THE_HEADER = 20

_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '\u00a0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
_DECIMAL = re.compile(r"\d+(?:[.,]\d+)?(e[+-]?\d{1,2})?")


class Trace:
    """`steps` holds pairs: a slot, and the bytes to allocate in it or 0 to free its block."""

    def __init__(self) -> None:
        self.steps = array("Q")
        self.requests = 0
        self.peak_live = 0
        self._live_bytes = 0
        self._live: dict[int, tuple[int, int, int]] = {}  # by pointer: slot, size and line
        self._vacant_slots: list[int] = []
        self._oddities: dict[str, list[int]] = {}  # how often, and the first line

    def notes(self) -> list[str]:
        """What a reader should know of lines that were not replayed just as they stand."""
        return [
            f"line {first}{f' and {count - 1:,} more' if count > 1 else ''}: {what}"
            for what, (count, first) in self._oddities.items()
        ]

    def note(self, what: str, line: int) -> None:
        self._oddities.setdefault(what, [0, line])[0] += 1

    def allocate(self, pointer: int, size: int, line: int) -> None:
        if pointer in self._live:
            raise ValueError(
                f"{pointer:#x} is allocated, and still live from line {self._live[pointer][2]}"
            )
        slot = self._vacant_slots.pop() if self._vacant_slots else len(self._live)
        self._live[pointer] = slot, size, line
        self.steps.extend((slot, size))
        self.requests += 1
        self._live_bytes += size
        self.peak_live = max(self.peak_live, self._live_bytes)

    def free(self, pointer: int, line: int) -> None:
        if pointer not in self._live:
            self.note("a free of something that the trace didn't allocate is left out", line)
            return
        slot, size, _ = self._live.pop(pointer)
        self._vacant_slots.append(slot)
        self.steps.extend((slot, 0))
        self._live_bytes -= size

    def free_the_rest(self) -> None:
        for pointer, (_, _, line) in list(self._live.items()):
            self.free(pointer, line)


def read(path: str) -> Trace:
    """Every block has been freed by the end of the result's steps."""
    trace = Trace()
    with Progress("reading the trace") as progress, open_text(path) as file:
        lines = _numbered_lines(file, path)
        delimiter, header = _find_header(lines, path)
        places = [header.index(column) for column in COLUMNS]
        for number, line in lines:
            if number % 10_000 == 0:
                progress.detail = f", line {number:,}"
            try:
                cells = _cells(line, delimiter)
                if any(cells) and cells != header:
                    _check_width(cells, header)
                    _add_row(trace, number, *(cells[place] for place in places))
            except (ValueError, csv.Error) as error:
                raise CommandError(f"{path}: line {number}: {error}") from None
    trace.free_the_rest()
    return trace


def _numbered_lines(file: TextIO, path: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
        if len(line) == LONGEST_LINE:
            raise CommandError(f"{path}: line {number}: it is too long to be a trace's")
        yield number, line


def _cells(line: str, delimiter: str) -> list[str]:
    """In lower case, and without empty ones at the end."""
    line = line.lower()
    if '"' in line:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = line.split(delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(lines: Iterable[tuple[int, str]], path: str) -> tuple[str, list[str]]:
    """A spreadsheet may have put a title above it, and chosen another delimiter."""
    for number, line in itertools.islice(lines, MOST_LINES_BEFORE_THE_HEADER):
        for delimiter in ",;\t|":
            cells = _cells(line.replace("\0", ""), delimiter)
            if set(COLUMNS) <= set(cells):
                return delimiter, cells
            if len(cells) > 3 and {"allocate", "free"} & set(cells):
                raise CommandError(
                    f"{path}: line {number}: no header before it names Action, Pointer and Size"
                )
    raise CommandError(
        f"{path}: line 1: a trace starts with Thread,Time,Action,Pointer,Size,Stream"
    )


def _check_width(cells: list[str], header: list[str]) -> None:
    """A line that was cut short may have lost digits, and one with more cells has slipped."""
    known = [place for place, name in enumerate(header) if name in (*COLUMNS, "stream")]
    if not known[-1] < len(cells) <= len(header):
        raise ValueError(
            f"it has {counted(len(cells), 'column')}, and the header has {len(header)}"
        )


def _add_row(trace: Trace, line: int, action: str, pointer: str, size: str) -> None:
    address, count = _pointer(pointer), _size(size)
    if action == "allocate failure":
        trace.note("a request that failed is left out", line)
    elif action not in ("allocate", "free"):
        raise ValueError(f"the action {action[:40]!r} isn't allocate, free or allocate failure")
    elif count > LARGEST_REQUEST:
        raise ValueError(f"the size {size[:40]} is more than any device could have")
    elif count == 0 and (action == "allocate" or address == 0):
        pass  # RMM logs requests for nothing, which take no memory.
    elif action == "free":
        trace.free(address, line)
    else:
        if "e" in size:
            trace.note("a size in scientific notation may have lost digits", line)
        trace.allocate(address, count, line)


def _pointer(text: str) -> int:
    if text == "(nil)":
        return 0
    if not re.fullmatch(r"(0x)?[0-9a-f]{1,20}", text):
        raise ValueError(f"the pointer {text[:40]!r} isn't a hexadecimal number")
    return int(text, 16)


def _size(text: str) -> int:
    """Sizes are whole, so in 1,024 and 1.024 the mark can only part thousands."""
    if text.isdecimal() and len(text) < 40:
        return int(text)
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise ValueError(f"the size {text!r} can be read in two ways; save sizes as plain numbers")
    if grouped := _GROUPED.fullmatch(text):
        return int(re.split("[.,]", text.replace(grouped[1], ""))[0])
    if _DECIMAL.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if number == int(number):
            return int(number)
    raise ValueError(f"the size {text[:40]!r} isn't a whole number of bytes")
