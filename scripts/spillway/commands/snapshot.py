"""`spillway snapshot`: asks a running process for a report. It sends no signal."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time

from ..errors import CommandError
from ..render.output import write_output
from ..text import printable
from .channel import ask

WRITE_A_FILE, SEND_THE_TEXT = b"f", b"t"
START_A_SEARCH, ASK_ABOUT_THE_SEARCH = b"h", b"s"
PATIENCE_SECONDS = 30


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway snapshot",
        description="Ask running processes of yours to write a report each, and print the paths.",
    )
    parser.add_argument(
        "pids",
        type=int,
        nargs="+",
        metavar="PID",
        help="This is the id of a process that uses CUDA under Spillway.",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="Write the report to this file, or to stdout for -, instead of beside the process's "
        "other reports. For several processes, name a folder.",
    )
    parser.add_argument(
        "--holders",
        action="store_true",
        help="Add the Python variables that keep PyTorch's tensors or JAX's arrays alive. The "
        "process pauses for up to two seconds while it searches for them.",
    )
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # The process may hang up.
    pids = list(dict.fromkeys(options.pids))
    if len(pids) > 1 and options.output == "-":
        raise CommandError("stdout takes one report; for several, -o names a folder")
    failures: list[str] = []
    for pid in pids:
        try:
            if options.holders and (why_not := _have_it_search(pid)):
                line = f"spillway: process {pid} has found no new holders, as {why_not}"
                print(printable(line), file=sys.stderr)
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


def _have_it_search(pid: int) -> str:
    """Waits for the search. Returns the reason if there was none, and the report is still taken."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    answer = ask(pid, START_A_SEARCH, PATIENCE_SECONDS)
    while answer == b"searching":
        if time.monotonic() > deadline:
            return f"its Python hasn't released the GIL in {PATIENCE_SECONDS} s"
        time.sleep(0.05)
        answer = ask(pid, ASK_ABOUT_THE_SEARCH, PATIENCE_SECONDS)
    if answer == b"done":
        return ""
    return answer.decode(errors="replace") or "it is ending, or runs an older release of Spillway"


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
