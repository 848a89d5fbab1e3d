"""Reads a trace: the CSV of SPILLWAY_TRACE and of RMM's logs, or a snapshot of PyTorch's."""

from __future__ import annotations

import csv
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import TextIO

from .. import library
from ..errors import CommandError
from ..progress import Progress
from ..text import counted
from . import file_kinds
from .text_file import as_text, open_unpacked
from .torch_snapshot import History, is_snapshot, read_snapshot

COLUMNS = ("action", "pointer", "size")
USUAL_HEADER = ["thread", "time", *COLUMNS, "stream"]
EARLY_NAMES = {"event type": "action", "address": "pointer", "size (bytes)": "size"}  # early RMM's
ACTIONS = ("allocate", "free", "allocate failure")
OTHER_SPELLINGS = {"alloc": "allocate", "deallocate": "free", "dealloc": "free"}
LARGEST_REQUEST = 1 << 48
LONGEST_LINE = 1 << 16
MOST_LINES_BEFORE_THE_HEADER = 20

_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '\u00a0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
_DECIMAL = re.compile(r"\d+(?:[.,]\d+)?(e[+-]?\d{1,2})?")


class Trace:
    """`steps` holds pairs: a slot, and the bytes to allocate in it or 0 to free its block.

    It and the figures are there after `finish`.
    """

    def __init__(self) -> None:
        self.steps = array("Q")
        self.requests = 0
        self.peak_live = 0
        self.rows = array("Q")  # as `library.Pairing` describes them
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
        self.rows.extend((pointer, size, line))

    def free(self, pointer: int, line: int) -> None:
        self.rows.extend((pointer, 0, line))

    def finish(self) -> None:
        """Pairs each free with its allocation, and frees what is left."""
        self.steps, paired = library.pair_rows(self.rows)
        self.rows = array("Q")
        pointer, size, line = paired.again
        if size:
            since = paired.before[2]
            raise ValueError(
                f"line {line}: {pointer:#x} is allocated again, but is still live from line {since}"
            )
        self.requests, self.peak_live = paired.steps // 2, paired.peak_live
        if paired.strays:
            what = "a free of something that the trace didn't allocate is left out"
            self._oddities[what] = [paired.strays, paired.first_stray_line]


def read(path: str) -> Trace:
    """Every block has been freed by the end of the result's steps."""
    trace = Trace()
    with Progress("reading the trace") as progress, open_unpacked(path) as file:
        if of_tensors := is_snapshot(file):
            _add_tensors(trace, read_snapshot(file, path))
        else:
            _add_lines(trace, as_text(file), path, progress)
    try:
        trace.finish()
    except ValueError as error:
        fault = (
            "a damaged snapshot: a tensor is allocated at the address of one that is still live"
            if of_tensors
            else error
        )
        raise CommandError(f"{path}: {fault}") from None
    return trace


def _add_tensors(trace: Trace, histories: list[History]) -> None:
    if not histories:
        return
    history = max(histories, key=lambda each: (bool(each.failures), len(each.changes)))
    if len(histories) > 1:
        which = "the one that ran out of memory" if history.failures else "the busiest"
        trace.note(
            f"the snapshot has several devices, and only device {history.device} ({which}) is "
            "replayed",
            0,
        )
    for _, address, change, _ in history.changes:
        if address is not None and change < 0:
            trace.free(address, 0)
        elif address is not None and change > 0:
            trace.allocate(address, min(change, LARGEST_REQUEST), 0)


def _add_lines(trace: Trace, file: TextIO, path: str, progress: Progress) -> None:
    lines = _numbered_lines(file, path)
    delimiter, header, last_read, first_rows = _find_header(lines, path)
    if (delimiter, header) == (",", USUAL_HEADER):
        lines = _unusual_lines(trace, file, last_read + 1, path, progress)
    places = [header.index(column) for column in COLUMNS]
    device = header.index("device id") if "device id" in header else None
    first_device = None
    for number, line in itertools.chain(first_rows, lines):
        if number % 10_000 == 0:
            progress.detail = f", line {number:,}"
        try:
            if any(cells := _cells(line, delimiter)) and _as_header(cells) != header:
                _check_width(cells, header)
                if device is not None and cells[device] != (
                    first_device := first_device or cells[device]
                ):
                    trace.note(
                        "a row is left out, because only the first device in the trace is replayed",
                        number,
                    )
                else:
                    _add_row(trace, number, *(cells[place] for place in places))
        except (ValueError, csv.Error) as error:
            raise CommandError(f"{path}: line {number}: {error}") from None


def _numbered_lines(file: TextIO, path: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
        yield _unless_too_long(number, line, path)


def _unusual_lines(
    trace: Trace, file: TextIO, number: int, path: str, progress: Progress
) -> Iterator[tuple[int, str]]:
    """The library reads the others into the trace, each in its turn."""
    rows = array("Q", [0]) * (library.ROW_WORDS << 15)
    while text := (file.read(1 << 20) + file.readline(LONGEST_LINE)).encode():
        progress.detail = f", line {number:,}"
        offset = 0
        while offset < len(text):
            first = number
            offset, number = library.read_usual_rows(text, offset, first, rows)
            trace.rows += rows[: library.ROW_WORDS * (number - first)]
            if offset < len(text):
                end = text.find(b"\n", offset) + 1 or len(text)
                yield _unless_too_long(number, text[offset:end].decode(), path)
                offset, number = end, number + 1


def _unless_too_long(number: int, line: str, path: str) -> tuple[int, str]:
    if len(line) >= LONGEST_LINE:
        raise CommandError(f"{path}: line {number}: it is too long to be a line of a trace")
    return number, line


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
) -> tuple[str, list[str], int, list[tuple[int, str]]]:
    """Gives the delimiter, the header, its line's number, and any row that stood in its place.

    A spreadsheet may have put a title above it, and chosen another delimiter. A log that was
    switched on or cut in the middle of a run has none.
    """
    for number, line in itertools.islice(lines, MOST_LINES_BEFORE_THE_HEADER):
        if (kind := file_kinds.kind_of(line)) in (file_kinds.DEBUG_LOG, file_kinds.REPORT):
            raise CommandError(f"{path}: it is {kind}")
        for delimiter in ",;\t|":
            cells = _cells(line.replace("\0", ""), delimiter)
            if set(COLUMNS) <= set(_as_header(cells)):
                return delimiter, _as_header(cells), number, []
            if (
                len(cells) == len(USUAL_HEADER)
                and OTHER_SPELLINGS.get(cells[2], cells[2]) in ACTIONS
                and cells[3].startswith(("0x", "(nil)"))
            ):
                return delimiter, USUAL_HEADER, number, [(number, line)]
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
    action = OTHER_SPELLINGS.get(action, action)
    if action == "allocate failure":
        trace.note("a request that failed is left out", line)
    elif action == "realloc":
        raise ValueError("it is a realloc, and the log doesn't say which block was reallocated")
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
    if not re.fullmatch(r"(0x)?0{0,4}[0-9a-f]{1,16}", text):
        raise ValueError(f"the pointer {text[:40]!r} isn't a hexadecimal number of 64 bits")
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
