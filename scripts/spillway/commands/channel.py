"""Asks a running process through its socket. docs/reports.md has the protocol."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
from pathlib import Path

from ..errors import CommandError
from ..progress import Progress


def ask(pid: int, request: bytes, patience: int) -> bytes:
    """`patience` is in seconds. The caller must ignore SIGPIPE, as the process may hang up."""
    try:
        with Progress(f"waiting for process {pid}"), _connect(pid, patience) as channel:
            channel.sendall(request)
            return channel.makefile("rb").read()
    except socket.timeout:
        raise CommandError(
            f"process {pid} gave no answer in {patience} s; is it stopped?"
        ) from None
    except FileNotFoundError:
        raise CommandError(f"there is no process {pid}") from None
    except PermissionError:
        raise CommandError(f"process {pid} is another user's; ask as that user") from None
    except OSError as error:
        raise CommandError(f"process {pid} gave no answer: {error.strerror}") from None


def _connect(pid: int, patience: int) -> socket.socket:
    """The channel is named after its own inode, so each of the process's sockets is tried."""
    process = Path("/proc", str(pid))
    for descriptor in (process / "fd").iterdir():
        with (
            contextlib.suppress(FileNotFoundError, ConnectionRefusedError),
            contextlib.ExitStack() as unless_found,
        ):
            if inode := re.fullmatch(r"socket:\[(\d+)\]", os.readlink(descriptor)):
                channel = unless_found.enter_context(socket.socket(socket.AF_UNIX))
                channel.settimeout(patience)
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
        f"process {pid} doesn't answer: it isn't running under Spillway, or hasn't initialised "
        "CUDA (a launcher such as mpirun never does)"
    )
