"""Reads a report's JSON, and checks each field as it is asked for."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import operator
from array import array
from collections.abc import Sequence
from itertools import repeat
from typing import Any, TypeVar

from ..errors import CommandError
from . import file_kinds, migration

NEWEST_FORMAT = 1

# Parsed, a report takes far more memory than its text. Eight devices with 1,024 sites of 32 frames
# each come to a fifth of these limits.
LARGEST_REPORT = 256 << 20
MOST_OBJECTS = 2_000_000
MOST_VALUES = 10_000_000

T = TypeVar("T")
Number = TypeVar("Number", int, float)


class NotAReport(CommandError):
    """Sound JSON of some other kind, or an empty file. A folder may hold those too."""


class Record:
    """A JSON object that knows where it came from, so that an error can say so."""

    def __init__(self, fields: Any, file: str, where: str = "") -> None:
        self._file = file
        self._where = where
        if not isinstance(fields, dict):
            raise self._error(f"{where.rstrip('.') or 'its top level'} is not an object")
        self._fields: dict[str, Any] = fields

    def names_of_objects_with(self, field: str) -> list[str]:
        members = self._fields.items()
        return [name for name, each in members if isinstance(each, dict) and field in each]

    def has(self, name: str) -> bool:
        return self._fields.get(name) is not None

    def is_set(self, name: str) -> bool:
        return self._fields.get(name) is True

    def count(self, name: str) -> int:
        value = self._fields.get(name)
        if type(value) is int and 0 <= value < 1 << 64:  # A job's reports have millions.
            return value
        return self._in_range(name, self._get(name, int, "a whole number"))

    def count_or_zero(self, name: str) -> int:
        """For a field that reports of earlier releases lack."""
        return self.count(name) if self.has(name) else 0

    def number(self, name: str) -> float:
        if isinstance(self._fields.get(name), int):
            return self.count(name)
        return self._in_range(name, self._get(name, float, "a number"))

    def fraction(self, name: str) -> float:
        if (value := self.number(name)) > 1:
            raise self._error(f"{self._where}{name} is above 1")
        return value

    def text(self, name: str) -> str:
        return self._get(name, str, "text")

    def text_or_empty(self, name: str) -> str:
        return self.text(name) if self.has(name) else ""

    def counts(self, name: str, length: int | None = None) -> array[int]:
        with contextlib.suppress(TypeError, OverflowError):
            if (found := array("Q", self.items(name))) and length in (None, len(found)):
                return found
        raise self._error(f"{self._where}{name} is not a list with a whole number for each period")

    def times(self, name: str, length: int) -> array[float]:
        with contextlib.suppress(TypeError, OverflowError):
            found = array("d", self.items(name))
            if len(found) == length and all(0 <= each < 1 << 64 for each in found):
                return found
        raise self._error(f"{self._where}{name} is not a list with a time for each period")

    def times_of_each(self, name: str, field: str) -> list[float]:
        with contextlib.suppress(KeyError, TypeError, OverflowError):  # The slow way says why.
            times = array("d", map(operator.itemgetter(field), self.items(name))).tolist()
            if min(times, default=0) >= 0 and sum(times) < 1 << 64:
                return times
        return [each.number(field) for each in self.records(name)]

    def items(self, name: str) -> list[Any]:
        return self._get(name, list, "a list")

    def texts(self, name: str) -> list[str]:
        if not all(isinstance(item, str) for item in self.items(name)):
            raise self._error(f"{self._where}{name} is not a list of strings")
        return self.items(name)

    def record(self, name: str) -> Record:
        return Record(self._get(name, dict, "an object"), self._file, f"{self._where}{name}.")

    def records(self, name: str) -> list[Record]:
        return [
            Record(item, self._file, f"{self._where}{name}[{index}].")
            for index, item in enumerate(self.items(name))
        ]

    def indices(self, name: str, below: int) -> list[int]:
        with contextlib.suppress(TypeError, OverflowError):
            if max(array("Q", self.items(name)), default=-1) < below:
                return self.items(name)
        raise self._error(f"{self._where}{name} is not a list of indices into frame_table")

    def counts_of_each(self, name: str, fields: Sequence[str], later: set[str]) -> array[int]:
        """Those fields of each object in a list. The `later` ones may be absent."""
        # Where this fails, the slow way below says why.
        with contextlib.suppress(KeyError, TypeError, OverflowError):
            items = self.items(name)
            figures = array("Q", [0]) * (len(items) * len(fields))
            for at, field in enumerate(fields):
                if field not in later or any(map(operator.contains, items, repeat(field))):
                    figures[at :: len(fields)] = array("Q", [each[field] for each in items])
            return figures
        return array(
            "Q",
            (
                each.count_or_zero(field) if field in later else each.count(field)
                for each in self.records(name)
                for field in fields
            ),
        )

    def _get(self, name: str, kind: type[T], described: str) -> T:
        value = self._fields.get(name)
        if not isinstance(value, kind):
            fault = f"is not {described}" if name in self._fields else "is missing"
            raise self._error(f"{self._where}{name} {fault}")
        return value

    def _in_range(self, name: str, value: Number) -> Number:
        if isinstance(value, bool) or not 0 <= value < 1 << 64:
            raise self._error(f"{self._where}{name} is out of range")
        return value

    def error(self, fault: str) -> CommandError:
        return self._error(f"{self._where.rstrip('.')} {fault}")

    def _error(self, fault: str) -> CommandError:
        return CommandError(f"{self._file}: not a Spillway report: {fault}")


def read_record(stream: io.BufferedReader, file: str) -> Record:
    content = _read_within_limits(stream, file)
    if (encoding := json.detect_encoding(content[:4])) != "utf-8":
        content = content.decode(encoding, errors="replace").encode()
    if not content or content.isspace():
        raise NotAReport(f"{file}: the file is empty")
    try:
        fields = _parse(content)
    except ValueError as error:
        kind = file_kinds.kind_of(content[:1000].decode(errors="replace"))
        if kind not in ("", file_kinds.REPORT):
            raise CommandError(f"{file}: it is {kind}") from None
        raise CommandError(f"{file}: not JSON, or cut short: {error}") from None
    except RecursionError:
        raise CommandError(f"{file}: not a Spillway report: it is nested too deeply") from None
    try:
        report = Record(fields, file)
        version = report.count("format")
    except CommandError as error:
        raise NotAReport(*error.args) from None
    if version > NEWEST_FORMAT:
        raise CommandError(f"{file}: format {version} needs a newer Spillway than this one")
    migration.migrate(fields)
    return report


def _read_within_limits(stream: io.BufferedReader, file: str) -> bytes:
    """A file of one piece is too short to pass a limit, and isn't counted."""
    pieces = [stream.read(2 * MOST_OBJECTS)]
    objects = values = 0
    while piece := stream.read(2 * MOST_OBJECTS):
        for each in [*pieces, piece] if len(pieces) == 1 else [piece]:
            objects += each.count(b"{") + each.count(b"[")
            values += each.count(b",")
        pieces.append(piece)
        for count, most, limit in (
            (sum(map(len, pieces)), LARGEST_REPORT, f"{LARGEST_REPORT >> 20} MiB"),
            (objects, MOST_OBJECTS, f"{MOST_OBJECTS:,} objects and lists"),
            (values, MOST_VALUES, f"{MOST_VALUES:,} values"),
        ):
            if count > most:
                raise CommandError(f"{file}: larger than a report can be ({limit})")
    return b"".join(pieces)


_FRAMES_START, _FRAMES_END = b'\n   "frames": [\n', b"\n   ]"

# For each stack of the last report: its text, with the end of the list, and what that parsed to.
_last_stacks: list[tuple[bytes, Any]] = []


def _parse(content: bytes) -> Any:
    """Stacks are most of a report, and a job's ranks have the same ones. So each is parsed once.

    They are cut out by the library's own layout, which no string can imitate, as none holds a raw
    line break. With another layout, a fault or a NaN of its own, the text is parsed as it is.
    """
    with contextlib.suppress(ValueError, IndexError):
        rest, stacks, done = [], [], 0
        guesses = iter(_last_stacks)  # Comparing with one is much quicker than a search and a hash.
        while (start := content.find(_FRAMES_START, done)) >= 0:
            rest.append(content[done:start])
            start += len(_FRAMES_START)
            stack = next(guesses, None)
            if stack is None or not content.startswith(stack[0], start):
                end = content.index(_FRAMES_END, start) + len(_FRAMES_END)
                stack = _parse_stack(content[start:end])
            stacks.append(stack)
            done = start + len(stack[0])
        _last_stacks[:] = stacks
        stacks.reverse()
        text = b'"frames": NaN'.join([*rest, content[done:]]).decode(errors="replace")
        return json.loads(text, parse_constant=lambda _: stacks.pop()[1])
    return json.loads(content.decode(errors="replace"))


@functools.lru_cache(maxsize=16384)
def _parse_stack(text: bytes) -> tuple[bytes, Any]:
    return text, json.loads("[" + text.decode(errors="replace"))
