"""`spillway run`: checks the settings, then becomes the program with the library preloaded."""

from __future__ import annotations

import argparse
import os
from typing import NoReturn

from ..errors import CommandError
from ..library import settings_problems, settings_table
from .inherited import inherited_environment, restore_signals
from .preload import with_preload

FRAMEWORK_ALLOCATOR = "SPILLWAY_FRAMEWORK_ALLOCATOR"


def main(arguments: list[str]) -> NoReturn:
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        raise CommandError("name a program to run, as in: spillway run -- ./program")

    chosen = {variable: value for variable, value in options.items() if value is not None}
    os.environ.update(chosen)
    # The library changes a framework's allocator only if this is set. It does that inside the
    # program, as the command may be a script that picks its own Python and sets variables.
    if not os.environ.get(FRAMEWORK_ALLOCATOR, "").strip():
        chosen[FRAMEWORK_ALLOCATOR] = "auto"
    if problems := settings_problems():
        raise CommandError(*problems)

    environment = with_preload(inherited_environment() | chosen)
    restore_signals()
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
        epilog="Put `spillway run` after a launcher such as mpirun or srun, as in: mpirun -n 4 "
        "spillway run -- ./program",
        allow_abbrev=False,
    )
    for setting in settings_table():
        setting.add_option_to(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser
