"""The text of a call site's line, from the report or from a file that hasn't changed since."""

from __future__ import annotations

import linecache
import os

from .sites import Site

LARGEST_FILE = 8 << 20
LONGEST_LINE = 100


def line_at(site: Site, started: float) -> str:
    """Empty if there is none. `started` is by the clock, or 0 if it isn't known."""
    if not site or not site[0].line:
        return ""
    text = " ".join((site[0].text or _line_in(site[0].file, site[0].line, started)).split())
    return text if len(text) <= LONGEST_LINE else text[: LONGEST_LINE - 3] + "..."


def _line_in(file: str, line: int, started: float) -> str:
    if not os.path.isfile(file):
        return ""
    status = os.stat(file)
    is_usable = status.st_size <= LARGEST_FILE and not 0 < started < status.st_mtime
    return linecache.getline(file, line) if is_usable else ""
