"""Recognises a file that was given to the wrong command, so that the error can say what it is."""

from __future__ import annotations

import re

TRACE = "a trace, and not a report; `spillway replay` reads it"
REPORT = "a report, and not a trace; `spillway show` reads it"
DEBUG_LOG = (
    "RMM's debug log, which doesn't list every request; `spillway replay` reads the CSV of RMM's "
    "logging adaptor (RMM_LOG_FILE)"
)

# RMM has written the level before the thread and the time, and after them.
MARKS = {
    DEBUG_LOG: r"RMM LOG BEGIN|^(\[\w+ *\])?\[ *\d+\]\[\d\d:\d\d:\d\d:\d+\]",
    TRACE: r"\b(Action|Event Type)\b.*\bSize\b|\b(allocate|free)\W{1,3}0x[0-9a-f]+\W{1,3}\d",
    REPORT: r'"format": ?\d',
}


def kind_of(start: str) -> str:
    """`start` is some of a file's first lines. Empty if they show none of the kinds."""
    found = (kind for kind, mark in MARKS.items() if re.search(mark, start[:1000], re.MULTILINE))
    return next(found, "")
