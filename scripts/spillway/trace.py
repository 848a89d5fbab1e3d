"""Reads a trace: the CSV of SPILLWAY_TRACE and of RMM's logs, or a snapshot of PyTorch's."""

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
from .text_file import as_text, open_unpacked
from .torch_snapshot import History, is_snapshot, read_snapshot

COLUMNS = ("action", "pointer", "size")
USUAL_HEADER = ["thread", "time", *COLUMNS, "stream"]
EARLY_NAMES = {"event type": "action", "address": "pointer", "size (bytes)": "size"}  # early RMM's
ACTIONS = ("allocate", "free", "allocate failure")
LARGEST_REQUEST = 1 << 48
LONGEST_LINE = 1 << 16
MOST_LINES_BEFORE_THE_HEADER = 20

# As Spillway and RMM write nearly every row. It is many times quicker than the general way.
_USUAL_ROW = re.compile(
    r'[^,"]*,[^,"]*,(allocate|free),0x([0-9a-f]{1,16}),([1-9][0-9]{0,13}),[0-9a-fx]+\n'
)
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
            if first
            else what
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
        self.steps.append(slot)
        self.steps.append(size)
        self.requests += 1
        self._live_bytes += size
        if self._live_bytes > self.peak_live:
            self.peak_live = self._live_bytes

    def free(self, pointer: int, line: int) -> None:
        if pointer not in self._live:
            self.note("a free of something that the trace didn't allocate is left out", line)
            return
        slot, size, _ = self._live.pop(pointer)
        self._vacant_slots.append(slot)
        self.steps.append(slot)
        self.steps.append(0)
        self._live_bytes -= size

    def free_the_rest(self) -> None:
        for pointer, (_, _, line) in list(self._live.items()):
            self.free(pointer, line)


def read(path: str) -> Trace:
    """Every block has been freed by the end of the result's steps."""
    trace = Trace()
    with Progress("reading the trace") as progress, open_unpacked(path) as file:
        if is_snapshot(file):
            _add_tensors(trace, read_snapshot(file, path), path)
        else:
            _add_lines(trace, _numbered_lines(as_text(file), path), path, progress)
    trace.free_the_rest()
    return trace


def _add_tensors(trace: Trace, histories: list[History], path: str) -> None:
    if not histories:
        return
    history = max(histories, key=lambda each: len(each.changes))
    if len(histories) > 1:
        trace.note(f"of its devices only the busiest, {history.device}, is replayed", 0)
    for number, (_, address, change, _) in enumerate(history.changes, 1):
        if address is not None and change < 0:
            trace.free(address, 0)
        elif address is not None and change > 0:
            try:
                trace.allocate(address, min(change, LARGEST_REQUEST), number)
            except ValueError:
                raise CommandError(
                    f"{path}: a damaged snapshot: a live tensor is made again"
                ) from None


def _add_lines(
    trace: Trace, lines: Iterator[tuple[int, str]], path: str, progress: Progress
) -> None:
    delimiter, header, first_rows = _find_header(lines, path)
    places = [header.index(column) for column in COLUMNS]
    is_usual = (delimiter, header) == (",", USUAL_HEADER)
    device = header.index("device id") if "device id" in header else None
    first_device = None
    for number, line in itertools.chain(first_rows, lines):
        if number % 10_000 == 0:
            progress.detail = f", line {number:,}"
        try:
            if is_usual and (row := _USUAL_ROW.fullmatch(line)):
                if row[1] == "free":
                    trace.free(int(row[2], 16), number)
                else:
                    trace.allocate(int(row[2], 16), int(row[3]), number)
            elif any(cells := _cells(line, delimiter)) and _as_header(cells) != header:
                _check_width(cells, header)
                if device is not None and cells[device] != (
                    first_device := first_device or cells[device]
                ):
                    trace.note("a row of another device than the first is left out", number)
                else:
                    _add_row(trace, number, *(cells[place] for place in places))
        except (ValueError, csv.Error) as error:
            raise CommandError(f"{path}: line {number}: {error}") from None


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


def _as_header(cells: list[str]) -> list[str]:
    return [EARLY_NAMES.get(cell, cell) for cell in cells]


def _find_header(
    lines: Iterable[tuple[int, str]], path: str
) -> tuple[str, list[str], list[tuple[int, str]]]:
    """Gives the delimiter, the header, and the row that it has read in the place of one.

    A spreadsheet may have put a title above it, and chosen another delimiter. A log that was
    switched on or cut in the middle of a run has none.
    """
    for number, line in itertools.islice(lines, MOST_LINES_BEFORE_THE_HEADER):
        for delimiter in ",;\t|":
            cells = _cells(line.replace("\0", ""), delimiter)
            if set(COLUMNS) <= set(_as_header(cells)):
                return delimiter, _as_header(cells), []
            if (
                len(cells) == len(USUAL_HEADER)
                and cells[2] in ACTIONS
                and cells[3].startswith(("0x", "(nil)"))
            ):
                return delimiter, USUAL_HEADER, [(number, line)]
            if len(cells) > 3 and {"allocate", "free"} & set(cells):
                raise CommandError(
                    f"{path}: line {number}: no header before it names Action, Pointer and Size"
                )
    raise CommandError(
        f"{path}: line 1: a trace starts with Thread,Time,Action,Pointer,Size,Stream"
    )


def _check_width(cells: list[str], header: list[str]) -> None:
    """A line that was cut short may have lost digits, and one with more cells has slipped."""
    known = [
        place for place, name in enumerate(header) if name in (*COLUMNS, "stream", "device id")
    ]
    if not known[-1] < len(cells) <= len(header):
        raise ValueError(
            f"it has {counted(len(cells), 'column')}, and the header has {len(header)}"
        )


def _add_row(trace: Trace, line: int, action: str, pointer: str, size: str) -> None:
    address, count = _pointer(pointer), _size(size)
    action = "allocate" if action == "alloc" else action
    if action == "allocate failure":
        trace.note("a request that failed is left out", line)
    elif action == "realloc":
        raise ValueError("it is a realloc, and the log doesn't say of which block")
    elif action not in ACTIONS:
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
