"""The text of a call site's line, from a file that hasn't changed since the program started."""

from __future__ import annotations

import linecache
import os

from .sites import Site

LARGEST_FILE = 8 << 20
LONGEST_LINE = 100


def line_at(site: Site, started: float) -> str:
    """Empty if there is none. `started` is by the clock, or 0 if it isn't known."""
    if not site or not site[0].line or not os.path.isfile(file := site[0].file):
        return ""
    status = os.stat(file)
    if status.st_size > LARGEST_FILE or 0 < started < status.st_mtime:
        return ""
    text = " ".join(linecache.getline(file, site[0].line).split())
    return text if len(text) <= LONGEST_LINE else text[: LONGEST_LINE - 3] + "..."
