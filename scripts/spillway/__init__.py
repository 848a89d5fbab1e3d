"""The `spillway` command, and the calls with which a Python program uses Spillway.

`enable` switches Spillway on, and `holders` works either way. The other calls do nothing while
Spillway is off, so a program that makes them also runs without it.
"""

from typing import Any

from .enabling import enable
from .installation import VERSION
from .program import (
    dedicated,
    holders,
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
    "enable",
    "holders",
    "mode",
    "persistent",
    "pool_handle",
    "pop_mode",
    "push_mode",
    "report",
    "resident",
    "trim",
]


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext spillway`."""
    from .notebook import load

    load(shell)
