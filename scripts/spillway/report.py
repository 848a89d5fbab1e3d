"""Reads a report, and checks each field as it is asked for."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TypeVar

from .errors import CommandError

NEWEST_FORMAT = 1
LARGEST_REPORT = 256 << 20

T = TypeVar("T")


class Record:
    """A JSON object that knows where it came from, so that an error can say so."""

    def __init__(self, fields: Any, file: str, where: str = "") -> None:
        self._file = file
        self._where = where
        if not isinstance(fields, dict):
            raise self._error(f"{where.rstrip('.') or 'its top level'} is not an object")
        self._fields: dict[str, Any] = fields

    def names(self) -> list[str]:
        return list(self._fields)

    def has(self, name: str) -> bool:
        return self._fields.get(name) is not None

    def count(self, name: str) -> int:
        value = self._get(name, int, "a whole number")
        if isinstance(value, bool) or not 0 <= value < 1 << 64:
            raise self._error(f"{self._where}{name} is out of range")
        return value

    def seconds(self, name: str) -> float:
        value = self._fields.get(name)
        return self.count(name) if isinstance(value, int) else self._get(name, float, "a number")

    def text(self, name: str) -> str:
        return self._get(name, str, "text")

    def texts(self, name: str) -> list[str]:
        return [str(item) for item in self._get(name, list, "a list")]

    def record(self, name: str) -> Record:
        return Record(self._get(name, dict, "an object"), self._file, f"{self._where}{name}.")

    def records(self, name: str) -> list[Record]:
        return [
            Record(item, self._file, f"{self._where}{name}[{index}].")
            for index, item in enumerate(self._get(name, list, "a list"))
        ]

    def _get(self, name: str, kind: type[T], described: str) -> T:
        value = self._fields.get(name)
        if not isinstance(value, kind):
            fault = f"is not {described}" if name in self._fields else "is missing"
            raise self._error(f"{self._where}{name} {fault}")
        return value

    def _error(self, fault: str) -> CommandError:
        return CommandError(f"{self._file}: not a Spillway report: {fault}")


def read_report(file: str) -> Record:
    try:
        with Path(file).open("rb") as stream:
            content = stream.read(LARGEST_REPORT + 1)
    except OSError as error:
        raise CommandError(f"{file}: {error.strerror}") from None
    if len(content) > LARGEST_REPORT:
        raise CommandError(f"{file}: larger than a report can be ({LARGEST_REPORT >> 20} MiB)")
    if not content.strip():
        raise CommandError(f"{file}: the file is empty")
    try:
        # Given bytes, json detects byte-order marks and UTF-16.
        report = Record(json.loads(content), file)
    except ValueError as error:
        raise CommandError(f"{file}: not JSON, or cut short: {error}") from None
    except RecursionError:
        raise CommandError(f"{file}: not a Spillway report: it is nested too deeply") from None
    if (version := report.count("format")) > NEWEST_FORMAT:
        raise CommandError(f"{file}: format {version} needs a newer Spillway than this one")
    return report
