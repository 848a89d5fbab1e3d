"""A line on stderr that says what long work is doing. Quick work, pipes and logs never get one."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from .text import printable

T = TypeVar("T")

QUIET_SECONDS = 1.0
SECONDS_BETWEEN_LINES = 0.2


class Progress:
    """For a `with` statement in which nothing else is printed. The line goes at its end."""

    def __init__(self, doing: str) -> None:
        self._doing = doing
        self.detail = ""
        self._done = threading.Event()
        # A thread of its own keeps the line alive while this one is in the library or a tool.
        self._drawer = threading.Thread(target=self._draw_until_done, daemon=True)

    def __enter__(self) -> Progress:
        if sys.stderr is not None and sys.stderr.isatty():
            self._drawer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._drawer.is_alive():
            self._drawer.join()

    def over(self, items: Collection[T]) -> Iterator[T]:
        for number, item in enumerate(items, 1):
            self.detail = f"{number:,} of {len(items):,}"
            yield item

    def _draw_until_done(self) -> None:
        start, drawn = time.monotonic(), ""
        with contextlib.suppress(OSError):  # The terminal may hang up.
            while not self._done.wait(SECONDS_BETWEEN_LINES if drawn else QUIET_SECONDS):
                parts = self._doing, self.detail, f"{time.monotonic() - start:.0f} s"
                line = printable(f"spillway: {', '.join(filter(None, parts))}")
                columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                drawn = line.ljust(len(drawn))[: columns - 1]
                print(end=f"\r{drawn}", file=sys.stderr, flush=True)
            if drawn:
                print(end=f"\r{' ' * len(drawn)}\r", file=sys.stderr, flush=True)
