"""Reads the pages in which running processes keep their figures. docs/reports.md has the layout."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import CommandError
from .report_json import Record

PAGE_NAME = "/memfd:spillway-live (deleted)"
HEADER = struct.Struct("<8sIIQ")  # magic, version, length of the text, sequence
PAGE_VERSION = 1
LONGEST_TEXT = 256 << 10


class LiveDevice(NamedTuple):
    ordinal: int
    name: str
    uuid: str
    bytes_total: int
    bytes_limit: int
    bytes_in_use: int
    bytes_in_use_peak: int
    bytes_reserved: int
    bytes_spilled: int
    bytes_spilled_peak: int
    requests: int
    refusals: int
    requests_per_second: float
    history: list[int]
    # An earlier release's page lacks these, and a process without PyTorch lacks the last two.
    busy: bool | None
    bytes_yielded: int | None
    bytes_tensors: int | None
    bytes_tensor_cache: int | None


class LiveProcess(NamedTuple):
    pid: int
    rank: int | None
    job: str
    command: str
    seconds: float
    devices: list[LiveDevice]


def running(pids: Sequence[int] = ()) -> list[LiveProcess]:
    """Those of `pids`, or else all, that the kernel lets this user look into."""
    found: dict[int, LiveProcess] = {}  # by the page's inode, as a new child has it for a moment
    for pid in sorted(pids or (int(name) for name in os.listdir("/proc") if name.isdecimal())):
        # A process may end at any moment, and a page may be of a later release.
        with contextlib.suppress(OSError, ValueError, struct.error, RecursionError, CommandError):
            if (page := _open_page(pid)) is not None:
                with open(page, "rb", buffering=0):
                    found.setdefault(os.fstat(page).st_ino, _process(pid, _text_in(page)))
    return list(found.values())


def why_unseen(pid: int) -> str:
    try:
        _open_page(pid)
    except PermissionError:
        return f"process {pid} belongs to another user; run this command as that user"
    except OSError:
        return f"there is no process {pid}"
    return (
        f"process {pid} isn't running under Spillway, or hasn't initialised CUDA (a launcher such "
        "as mpirun never does)"
    )


def _open_page(pid: int) -> int | None:
    for entry in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path := f"/proc/{pid}/fd/{entry}") == PAGE_NAME:
                return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    return None


def _text_in(page: int) -> bytes:
    """The sequence is odd while the process writes, and changes with each update."""
    for _ in range(20):
        header = os.pread(page, HEADER.size, 0)
        magic, version, length, sequence = HEADER.unpack(header)
        if (magic, version) != (b"spillway", PAGE_VERSION) or length > LONGEST_TEXT:
            break
        text = os.pread(page, length, HEADER.size)
        if sequence % 2 == 0 and os.pread(page, HEADER.size, 0) == header:
            return text
        time.sleep(0.001)
    raise ValueError("the page can't be read")


def _process(pid: int, text: bytes) -> LiveProcess:
    page = Record(json.loads(text), "")
    return LiveProcess(
        pid=pid,
        rank=page.count("rank") if page.has("rank") else None,
        job=page.text("job"),
        command=shlex.join(page.texts("command")),
        seconds=page.number("seconds"),
        devices=sorted(_device(each) for each in page.records("devices")),
    )


def _device(device: Record) -> LiveDevice:
    others = {
        "name": device.text("name"),
        "uuid": device.text("uuid"),
        "requests_per_second": device.number("requests_per_second"),
        "history": device.indices("history", 1 << 64),
        "busy": device.is_set("busy") if device.has("busy") else None,
    }
    for name in "bytes_yielded", "bytes_tensors", "bytes_tensor_cache":
        others[name] = device.count(name) if device.has(name) else None
    return LiveDevice._make(
        others[name] if name in others else device.count(name) for name in LiveDevice._fields
    )
