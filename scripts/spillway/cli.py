"""Picks the subcommand, and turns its failures into lines and an exit status."""

from __future__ import annotations

import argparse
import importlib
import io
import signal
import sys

from .commands import inherited
from .errors import CommandError
from .installation import PREFIX, VERSION
from .text import printable

# Each is a module of `commands` with a `main`, and only the one that is asked for is imported.
SUBCOMMANDS = {
    "run": "Run a CUDA program under Spillway.",
    "show": "Explain why a job needed its memory, and list the call sites that held it.",
    "diff": "Show what grew between two reports.",
    "check": "Check reports against memory budgets, for use in CI.",
    "top": "Watch the processes that are running under Spillway.",
    "metrics": "Export the memory figures of running processes to Prometheus.",
    "snapshot": "Ask running processes to write a report.",
    "limit": "Change the device memory limit of a running process.",
    "html": "Turn reports into an HTML page that works offline.",
    "export": "Convert a report for flame graph tools or Perfetto.",
    "replay": "Replay a trace, to compare how much memory each kind of pool would hold.",
    "doctor": "Check what works on this machine, and suggest what to do next.",
}


def main() -> int:
    inherited.take_note_from(sys.argv)
    parser = argparse.ArgumentParser(
        prog="spillway",
        description="Pool, spill and account for the GPU memory of unmodified CUDA programs.",
        epilog="`spillway COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"spillway {VERSION}")
    parser.add_argument(
        "--prefix",
        action="store_true",
        help="Print the folder that holds lib/libspillway.so and include/spillway.h.",
    )
    choices = parser.add_subparsers(dest="subcommand", metavar="COMMAND")
    for name, summary in SUBCOMMANDS.items():
        choices.add_parser(name, help=summary)
    # Each subcommand parses its own arguments, as `run` needs the library to list its options.
    chosen = parser.parse_args(sys.argv[1:2])
    if chosen.prefix:
        sys.stdout.buffer.write(bytes(PREFIX) + b"\n")
        return 0
    if chosen.subcommand is None:
        parser.print_help(sys.stderr)
        return 2
    subcommand = importlib.import_module(f".commands.{chosen.subcommand}", __package__)

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `spillway show | head` ends quietly
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        subcommand.main(sys.argv[2:])
    except CommandError as error:
        for line in error.args:
            print(f"spillway: {printable(line)}", file=sys.stderr)
        return error.status
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        print(
            f"spillway: this command needs the Python package {package}: pip install {package}",
            file=sys.stderr,
        )
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
