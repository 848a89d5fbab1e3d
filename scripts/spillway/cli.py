"""Picks the subcommand, and turns its failures into lines and an exit status."""

from __future__ import annotations

import argparse
import io
import signal
import sys

from . import replay, run, show
from .errors import CommandError
from .text import printable

SUBCOMMANDS = {
    "run": (run.main, "run a CUDA program under Spillway"),
    "show": (show.main, "print reports as tables"),
    "replay": (replay.main, "say what each pool policy would hold for a trace"),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="spillway",
        description="Pool, spill and account for the GPU memory of unmodified CUDA programs.",
    )
    choices = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, (_, summary) in SUBCOMMANDS.items():
        choices.add_parser(name, help=summary)
    # Each subcommand parses its own arguments, as `run` needs the library to list its options.
    subcommand, _ = SUBCOMMANDS[parser.parse_args(sys.argv[1:2]).subcommand]

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `spillway show | head` ends quietly
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        subcommand(sys.argv[2:])
    except CommandError as error:
        for line in error.args:
            print(f"spillway: {printable(line)}", file=sys.stderr)
        return error.status
    return 0
