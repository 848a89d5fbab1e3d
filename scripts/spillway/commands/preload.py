"""The environment in which a program runs under Spillway."""

from __future__ import annotations

import re

from ..errors import CommandError
from ..installation import LIBRARY


def with_preload(environment: dict[str, str]) -> dict[str, str]:
    """What is preloaded already stays first, as a sanitizer's runtime insists on that."""
    result = dict(environment)

    def append(variable: str, entry: str) -> None:
        result[variable] = ":".join(filter(None, [result.get(variable), entry]))

    entry = str(LIBRARY)
    if ":" in entry:
        raise CommandError(f"can't preload {LIBRARY}; move it to a path without a colon")
    if " " in entry:  # LD_PRELOAD splits at spaces, and the search path doesn't.
        append("LD_LIBRARY_PATH", str(LIBRARY.parent))
        entry = LIBRARY.name
    if entry not in re.split("[: ]", result.get("LD_PRELOAD", "")):
        append("LD_PRELOAD", entry)
    return result
