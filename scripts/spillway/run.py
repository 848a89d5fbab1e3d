"""`spillway run`: checks the settings, then becomes the program with the library preloaded."""

from __future__ import annotations

import argparse
import os
import re
import signal
from pathlib import Path
from typing import NoReturn

from .errors import CommandError
from .library import library_path, settings_problems, settings_table


def main(arguments: list[str]) -> NoReturn:
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        raise CommandError("name a program to run, as in: spillway run -- ./program")

    chosen = {variable: value for variable, value in options.items() if value is not None}
    os.environ.update(chosen)
    if problems := settings_problems():
        raise CommandError(*problems)

    environment = _inherited_environment() | chosen
    _preload(environment, library_path())
    # Python ignores these two, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
        raise CommandError(f"can't run {command[0]}: {error.strerror}", status=status) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spillway run",
        usage="spillway run [options] -- PROGRAM [ARGUMENT ...]",
        description="Run a CUDA program under Spillway. Each option sets a SPILLWAY_ variable.",
        allow_abbrev=False,
    )
    for setting in settings_table():
        setting.add_option_to(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _inherited_environment() -> dict[str, str]:
    """The environment from before Python started, which sets LC_CTYPE in the C locale."""
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        return dict(os.environ)
    parts = (entry.partition("=") for entry in entries)
    return {name: value for name, equals, value in parts if name and equals}


def _preload(environment: dict[str, str], library: Path) -> None:
    """What is preloaded already stays first, as a sanitizer's runtime insists on that."""

    def append(variable: str, entry: str) -> None:
        environment[variable] = ":".join(filter(None, [environment.get(variable), entry]))

    if ":" in str(library):
        raise CommandError(f"can't preload {library}; move it to a path without a colon")
    entry = str(library)
    if " " in entry:  # LD_PRELOAD splits at spaces, and the search path doesn't.
        append("LD_LIBRARY_PATH", str(library.parent))
        entry = library.name
    if entry not in re.split("[: ]", environment.get("LD_PRELOAD", "")):
        append("LD_PRELOAD", entry)
