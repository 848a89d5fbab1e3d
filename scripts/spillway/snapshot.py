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

from .errors import CommandError
from .output import write_output
from .progress import Progress
from .text import printable

WRITE_A_FILE, SEND_THE_TEXT = b"f", b"t"
PATIENCE_SECONDS = 30


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway snapshot",
        description="Ask a running process of yours for a report, and print its path.",
    )
    parser.add_argument("pid", type=int, metavar="PID", help="the process that uses CUDA")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="write it here, or for - to stdout, and not beside the process's others",
    )
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # The process may hang up.
    if options.output is None:
        path = os.fsdecode(_ask(options.pid, WRITE_A_FILE))
        if not path:
            raise CommandError(
                f"process {options.pid} wrote no report, as it is ending or SPILLWAY_REPORT is off "
                "or unwritable; -o FILE has this command write it"
            )
        print(printable(path))
        return
    report = _ask(options.pid, SEND_THE_TEXT)
    if not report.endswith(b"\n}\n"):
        raise CommandError(f"process {options.pid} sent no whole report; it may have ended")
    write_output(report.decode(errors="replace"), options.output)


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
