"""The `spillway` command, and calls for a program that runs under Spillway.

Without the preload those calls do nothing, so a program that makes them runs either way.
"""

from .installation import VERSION
from .program import (
    dedicated,
    mode,
    persistent,
    pool_handle,
    pop_mode,
    push_mode,
    report,
    resident,
    trim,
)

__version__ = VERSION
__all__ = [
    "dedicated",
    "mode",
    "persistent",
    "pool_handle",
    "pop_mode",
    "push_mode",
    "report",
    "resident",
    "trim",
]
