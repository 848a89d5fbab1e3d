"""`spillway snapshot`: asks a running process for a report. It sends no signal."""

from __future__ import annotations

import argparse
import os
import signal

from ..errors import CommandError
from ..render.output import write_output
from ..text import printable
from .channel import ask

WRITE_A_FILE, SEND_THE_TEXT = b"f", b"t"
PATIENCE_SECONDS = 30


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway snapshot",
        description="Ask running processes of yours for a report each, and print the paths.",
    )
    parser.add_argument("pids", type=int, nargs="+", metavar="PID", help="a process that uses CUDA")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="write it here, or for - to stdout, and not beside the process's others; "
        "for several processes, a folder",
    )
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # The process may hang up.
    pids = list(dict.fromkeys(options.pids))
    if len(pids) > 1 and options.output == "-":
        raise CommandError("stdout takes one report; for several, -o names a folder")
    failures: list[str] = []
    for pid in pids:
        try:
            if options.output is None:
                _have_it_write(pid)
            elif len(pids) == 1:
                _write(pid, options.output)
            else:
                _write(pid, path := os.path.join(options.output, f"spillway-{pid}.json"))
                print(printable(path))
        except CommandError as error:
            failures += error.args
    if failures:
        raise CommandError(*failures)


def _have_it_write(pid: int) -> None:
    if not (path := os.fsdecode(ask(pid, WRITE_A_FILE, PATIENCE_SECONDS))):
        raise CommandError(
            f"process {pid} wrote no report, as it is ending or SPILLWAY_REPORT is off or "
            "unwritable; -o FILE has this command write it"
        )
    print(printable(path))


def _write(pid: int, output: str) -> None:
    report = ask(pid, SEND_THE_TEXT, PATIENCE_SECONDS)
    if not report.endswith(b"\n}\n"):
        raise CommandError(f"process {pid} sent no whole report; it may have ended")
    write_output(report.decode(errors="replace"), output)
