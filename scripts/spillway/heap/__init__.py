"""Finds the holders of device memory: the Python variables that keep tensors alive.

This package runs inside the user's program. It imports only the standard library and nothing from
the rest of Spillway, because the preloaded library also loads it into programs whose Python doesn't
have Spillway installed (see attach.py).
"""

from __future__ import annotations

import gc
import time
from collections.abc import Collection, Mapping
from typing import Any

from .frameworks import Frameworks
from .groups import Holder, holders_in
from .roots import Roots
from .search import Search

USUAL_SECONDS = 4.0

# The rest of the time is for grouping and naming what was found, and for freeing the search's data.
SHARE_OF_TIME_FOR_SEARCHING = 0.6


def find_holders(
    seconds: float = USUAL_SECONDS,
    enough_bytes: float = float("inf"),
    only_addresses: Collection[int] | None = None,
    fixtures: Mapping[str, Any] | None = None,
    paused_thread: int | None = None,
) -> list[Holder]:
    """Returns the holders, largest first. A last entry says so if the time ran out.

    Libraries' variables are searched only until `enough_bytes` have been found. `only_addresses`
    leaves out all other tensors. `fixtures` are further variables that the user knows by name.
    `paused_thread` is the id of a thread that is known to wait for the search.
    """
    deadline = time.monotonic() + SHARE_OF_TIME_FOR_SEARCHING * seconds
    frameworks = Frameworks(paused_thread)
    if not frameworks.are_loaded:
        return []
    # A garbage collection would run the program's `__del__` methods, and would slow the search.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with frameworks.without_overrides():
            search = Search(Roots(fixtures or {}), frameworks, only_addresses)
            is_complete = search.run(deadline, enough_bytes)
            holders = holders_in(search, frameworks)
            del search
    finally:
        if was_collecting:
            gc.enable()
    if not is_complete:
        path = f"(the search stopped at its limit of {seconds:g} s, so holders may be missing)"
        holders.append({"path": path, "bytes": 0, "tensors": 0, "kind": "stopped", "where": ""})
    return holders
