"""A line on stderr that says what long work is doing. Quick work, pipes and logs never get one."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

QUIET_SECONDS = 1.0


class Progress:
    """For a `with` statement in which nothing else is printed. The line goes at its end."""

    def __init__(self, doing: str) -> None:
        self._doing = doing
        self.detail = ""
        self._timer = threading.Timer(QUIET_SECONDS, self._show)
        self._shown = contextlib.ExitStack()

    def __str__(self) -> str:
        return self._doing + self.detail

    def __enter__(self) -> Progress:
        if sys.stderr is not None and sys.stderr.isatty():
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        with contextlib.suppress(OSError):  # The terminal may have hung up.
            self._shown.close()

    def over(self, items: Collection[T]) -> Iterator[T]:
        for number, item in enumerate(items, 1):
            self.detail = f", {number:,} of {len(items):,}"
            yield item

    def _show(self) -> None:
        with contextlib.suppress(ImportError):  # Work that prints no table needs no rich.
            from rich.console import Console
            from rich.progress import Progress as Display
            from rich.progress import TextColumn, TimeElapsedColumn

            words = TextColumn("spillway: {task.fields[work]}", markup=False)
            stderr = Console(stderr=True)
            display = Display(words, TimeElapsedColumn(), console=stderr, transient=True)
            display.add_task("", work=self)
            self._shown.enter_context(display)
