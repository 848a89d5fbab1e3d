"""What this process inherited, as it was before Python started and changed some of it."""

from __future__ import annotations

import os
import signal

_OPTION = "--ignored-signals="
_ignored_signals: list[str] = []


def take_note_from(arguments: list[str]) -> None:
    """Takes out the argument that launcher.c puts first. Without it, none counts as ignored."""
    if arguments[1:] and arguments[1].startswith(_OPTION):
        _ignored_signals[:] = arguments.pop(1).removeprefix(_OPTION).split(",")


def restore_signals() -> None:
    """Python ignores these two, and a program would inherit that."""
    for each in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(each, signal.SIG_IGN if each.name in _ignored_signals else signal.SIG_DFL)


def inherited_environment() -> dict[str, str]:
    """Python sets LC_CTYPE in the C locale."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return dict(os.environ)
    parts = (entry.partition("=") for entry in entries)
    return {name: value for name, equals, value in parts if name and equals}
