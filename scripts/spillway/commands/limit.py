"""`spillway limit`: changes the device limit of a running process."""

from __future__ import annotations

import argparse
import json
import os
import signal
import time

from ..errors import CommandError
from ..readers.report_json import Record
from ..text import size
from .channel import ask

SET_THE_LIMIT = b"l"
LONGEST_SIZE = 64

# How long the process may take to answer, and for how long its memory may stand still.
PATIENCE_SECONDS = 5


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway limit",
        description="Change how much memory one of your running processes may hold on each device. "
        "Memory beyond the limit moves to the host if it is movable, and comes back "
        "when the limit is raised.",
    )
    parser.add_argument(
        "pid",
        type=int,
        metavar="PID",
        help="Change the limit of this process, which must be using CUDA under Spillway.",
    )
    parser.add_argument(
        "size",
        metavar="SIZE",
        help="Set the limit to this size, such as 8G or 50%%. `none` removes the limit.",
    )
    # A size such as -1G is a bad size, and no option.
    is_plain = (
        len(arguments) == 2 and arguments[0].isdecimal() and arguments[1] not in ("-h", "--help")
    )
    options = parser.parse_args(["--", *arguments] if is_plain else arguments)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)

    text = options.size.strip()
    can_be_sent = text.isascii() and text.isprintable() and 0 < len(text) <= LONGEST_SIZE
    if not can_be_sent or not (answer := _ask(options.pid, text)).is_set("is_size_valid"):
        raise CommandError(f"{options.size!r} isn't a size such as 8G or 50%, or none")
    devices = _once_settled(options.pid, answer.records("devices"))
    if not devices:
        print(f"Process {options.pid} has used no device yet. The limit applies once it does.")
    for device in sorted(devices, key=lambda each: each.count("ordinal")):
        print(*_lines(device), sep="\n")


def _ask(pid: int, size_text: str) -> Record:
    """With an empty `size_text` it changes nothing."""
    answer = ask(pid, SET_THE_LIMIT + os.fsencode(size_text) + b"\n", PATIENCE_SECONDS)
    try:
        return Record(json.loads(answer), f"process {pid}")
    except ValueError:
        raise CommandError(
            f"process {pid} gave no answer; it has ended, or runs an earlier release of Spillway"
        ) from None


def _once_settled(pid: int, devices: list[Record]) -> list[Record]:
    """Waits while the process is moving its memory."""
    least_held, last_progress = _held(devices), time.monotonic()
    while not all(each.is_set("is_settled") for each in devices):
        if time.monotonic() - last_progress > PATIENCE_SECONDS:
            break
        time.sleep(0.02)
        devices = _ask(pid, "").records("devices")
        if _held(devices) < least_held:
            least_held, last_progress = _held(devices), time.monotonic()
    return devices


def _held(devices: list[Record]) -> int:
    return sum(each.count("bytes_on_device") for each in devices)


def _lines(device: Record) -> list[str]:
    limit, held = device.count("bytes_limit"), device.count("bytes_on_device")
    spilled = device.count("bytes_spilled")
    name = f"Device {device.count('ordinal')}"
    has = f"a limit of {size(limit)}" if limit < device.count("bytes_total") else "no limit"
    on_host = f", and {size(spilled)} on the host" if spilled else ""
    lines = [f"{name} has {has}. The process holds {size(held)} there{on_host}."]
    if held <= limit:
        return lines
    if not device.is_set("is_settled"):
        reason = (
            "The process is capturing a graph or waiting for the driver, and will go on trying."
        )
    elif device.count("bytes_movable"):
        reason = "SPILLWAY_SPILL_LIMIT may leave no room for it on the host."
    elif device.is_set("is_by_use"):
        reason = "It is memory that has to stay on the device, such as memory from cuMemCreate."
    else:
        reason = (
            "It is ordinary device memory. Start the job with `spillway run --placement use` to "
            "make its memory movable."
        )
    return [*lines, f"  {size(held - limit)} beyond the limit couldn't move. {reason}"]
