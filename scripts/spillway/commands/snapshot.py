"""`spillway snapshot`: asks a running process for a report. It sends no signal."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import socket
import struct
from pathlib import Path

from ..errors import CommandError
from ..progress import Progress
from ..render.output import write_output
from ..text import printable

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
    if not (path := os.fsdecode(_ask(pid, WRITE_A_FILE))):
        raise CommandError(
            f"process {pid} wrote no report, as it is ending or SPILLWAY_REPORT is off or "
            "unwritable; -o FILE has this command write it"
        )
    print(printable(path))


def _write(pid: int, output: str) -> None:
    report = _ask(pid, SEND_THE_TEXT)
    if not report.endswith(b"\n}\n"):
        raise CommandError(f"process {pid} sent no whole report; it may have ended")
    write_output(report.decode(errors="replace"), output)


def _ask(pid: int, request: bytes) -> bytes:
    try:
        with Progress(f"waiting for process {pid}"), _connect(pid) as channel:
            channel.sendall(request)
            return channel.makefile("rb").read()
    except socket.timeout:
        raise CommandError(
            f"process {pid} gave no answer in {PATIENCE_SECONDS} s; is it stopped?"
        ) from None
    except FileNotFoundError:
        raise CommandError(f"there is no process {pid}") from None
    except PermissionError:
        raise CommandError(f"process {pid} is another user's; ask as that user") from None
    except OSError as error:
        raise CommandError(f"process {pid} gave no answer: {error.strerror}") from None


def _connect(pid: int) -> socket.socket:
    """The channel is named after its own inode, so each of the process's sockets is tried."""
    process = Path("/proc", str(pid))
    for descriptor in (process / "fd").iterdir():
        with (
            contextlib.suppress(FileNotFoundError, ConnectionRefusedError),
            contextlib.ExitStack() as unless_found,
        ):
            if inode := re.fullmatch(r"socket:\[(\d+)\]", os.readlink(descriptor)):
                channel = unless_found.enter_context(socket.socket(socket.AF_UNIX))
                channel.settimeout(PATIENCE_SECONDS)
                channel.connect(f"\0spillway-{inode[1]}")
                _, user, _ = struct.unpack(
                    "iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                )
                if user != os.geteuid():
                    raise PermissionError
                unless_found.pop_all()
                return channel
    if os.readlink(process / "ns/net") != os.readlink("/proc/self/ns/net"):
        raise CommandError(
            f"process {pid} has another network namespace; ask from inside its container"
        )
    raise CommandError(
        f"process {pid} doesn't answer: it isn't under Spillway, or hasn't started CUDA, "
        "as a launcher never does"
    )
