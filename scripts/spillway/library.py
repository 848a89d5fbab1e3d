"""Finds libspillway.so, and asks it about settings, so that there is one table and one parser."""

from __future__ import annotations

import ctypes
import json
from pathlib import Path
from typing import Any, NamedTuple

from .errors import CommandError


class Setting(NamedTuple):
    variable: str
    default: str
    accepts: str
    meaning: str

    @property
    def option(self) -> str:
        return "--" + self.variable.removeprefix("SPILLWAY_").lower().replace("_", "-")


def library_path() -> Path:
    """This package is PREFIX/lib/python/spillway."""
    return Path(__file__).resolve().parents[2] / "libspillway.so"


def settings_table() -> list[Setting]:
    return [Setting(**row) for row in _describe_settings()["settings"]]


def settings_problems() -> list[str]:
    """What the library would warn of in this process's environment."""
    return list(_describe_settings()["problems"])


def _describe_settings() -> Any:
    try:
        describe = ctypes.CDLL(str(library_path())).spillway_internal_settings
    except OSError as error:
        raise CommandError(f"can't load the library: {error}") from None
    describe.argtypes = [ctypes.c_char_p, ctypes.c_size_t]
    describe.restype = ctypes.c_size_t
    buffer = ctypes.create_string_buffer(describe(None, 0) + 1)
    describe(buffer, len(buffer))
    return json.loads(buffer.value)
