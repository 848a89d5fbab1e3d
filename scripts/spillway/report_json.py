"""Reads a report's JSON, and checks each field as it is asked for."""

from __future__ import annotations

import contextlib
import functools
import json
from typing import Any, TypeVar

from .errors import CommandError
from .text_file import open_text

NEWEST_FORMAT = 1
LARGEST_REPORT = 256 << 20

T = TypeVar("T")
Number = TypeVar("Number", int, float)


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

    def count(self, name: str) -> int:
        value = self._fields.get(name)
        if type(value) is int and 0 <= value < 1 << 64:  # A job's reports have millions.
            return value
        return self._in_range(name, self._get(name, int, "a whole number"))

    def count_or_zero(self, name: str) -> int:
        """For a field that reports of earlier releases lack."""
        return self.count(name) if self.has(name) else 0

    def seconds(self, name: str) -> float:
        if isinstance(self._fields.get(name), int):
            return self.count(name)
        return self._in_range(name, self._get(name, float, "a number"))

    def fraction(self, name: str) -> float:
        if (value := self.seconds(name)) > 1:
            raise self._error(f"{self._where}{name} is above 1")
        return value

    def text(self, name: str) -> str:
        return self._get(name, str, "text")

    def items(self, name: str) -> list[Any]:
        return self._get(name, list, "a list")

    def texts(self, name: str) -> list[str]:
        if not all(isinstance(item, str) for item in self.items(name)):
            raise self._error(f"{self._where}{name} is not a list of texts")
        return self.items(name)

    def record(self, name: str) -> Record:
        return Record(self._get(name, dict, "an object"), self._file, f"{self._where}{name}.")

    def records(self, name: str) -> list[Record]:
        return [
            Record(item, self._file, f"{self._where}{name}[{index}].")
            for index, item in enumerate(self.items(name))
        ]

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

    def _error(self, fault: str) -> CommandError:
        return CommandError(f"{self._file}: not a Spillway report: {fault}")


def read_record(file: str) -> Record:
    with open_text(file) as stream:
        content = stream.read(LARGEST_REPORT + 1)
    if len(content) > LARGEST_REPORT:
        raise CommandError(f"{file}: larger than a report can be ({LARGEST_REPORT >> 20} MiB)")
    if not content.strip():
        raise CommandError(f"{file}: the file is empty")
    try:
        report = Record(_parse(content), file)
    except ValueError as error:
        raise CommandError(f"{file}: not JSON, or cut short: {error}") from None
    except RecursionError:
        raise CommandError(f"{file}: not a Spillway report: it is nested too deeply") from None
    if (version := report.count("format")) > NEWEST_FORMAT:
        raise CommandError(f"{file}: format {version} needs a newer Spillway than this one")
    return report


def _parse(text: str) -> Any:
    """Stacks are most of a report, and a job's ranks have the same ones. So each is parsed once.

    They are cut out by the library's own layout, which no string can imitate, as none holds a raw
    line break. With another layout, a fault or a NaN of its own, the text is parsed as it is.
    """
    first, *pieces = text.split('\n   "frames": [\n')
    cut = [piece.partition("\n   ]") for piece in pieces]
    with contextlib.suppress(ValueError, IndexError):
        stacks = [_parse_items(frames) for frames, _, _ in reversed(cut)]
        rest = '"frames": NaN'.join([first, *(after for _, _, after in cut)])
        return json.loads(rest, parse_constant=lambda _: stacks.pop())
    return json.loads(text)


@functools.cache
def _parse_items(text: str) -> Any:
    return json.loads(f"[{text}]")
