"""Jobs that share a simulated device: the time of a switch, and the cost of keeping track.

The simulator's moves take no time. So a switch is modelled as the time that the two processes take
to agree on it, plus the time of all their moves, one after another, at an RTX 4090's copy rate.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_uint64
from pathlib import Path
from statistics import median

from measure import BUILD, LIBRARY
from spillway.render import terminal

DEVICE = 512 << 20
CARD, COPY_RATE = 24 << 30, 20e9  # As in tests/sim/README.md.
CROWD = 16


def _serve(size: int) -> None:
    """The job. It answers each line with its bytes on the host and the bytes that it has moved."""
    cuda, context, block = ctypes.CDLL("libcuda.so.1"), c_uint64(), c_uint64()
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
    cuda.cuCtxSetCurrent(context)
    if cuda.cuMemAlloc_v2(byref(block), c_size_t(size)) != 0:
        sys.exit("the request was refused")
    is_working, text = False, ctypes.create_string_buffer(1 << 20)
    while True:
        if not select.select([0], [], [], 0.01 if is_working else None)[0]:
            cuda.cuMemcpyDtoH_v2(text, block, c_size_t(1))
            continue
        if not (order := os.read(0, 64).strip()):
            return
        is_working = {b"work": True, b"rest": False}.get(order, is_working)
        ctypes.CDLL(None).spillway_report(0, text, c_size_t(len(text)))
        device = json.loads(text.value)["devices"][0]
        moved = device["bytes_brought_back"] + device["bytes_sent_back"]
        print(cuda.simcuda_bytes_on_host(block, c_size_t(size)), moved, flush=True)


class Job:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def tell(self, order: str) -> tuple[int, int]:
        assert self._process.stdin is not None and self._process.stdout is not None
        print(order, file=self._process.stdin, flush=True)
        on_host, moved = map(int, self._process.stdout.readline().split())
        return on_host, moved

    def wait_for_its_memory(self) -> None:
        end = time.monotonic() + 60
        while self.tell("look")[0] > 0:
            if time.monotonic() > end:
                sys.exit("bench: a busy job's memory never came back")
            time.sleep(0.01)

    def seconds_of_spillways_threads(self) -> float:
        threads = Path(f"/proc/{self._process.pid}/task").iterdir()
        ours = [each for each in threads if (each / "comm").read_text().startswith("spillway")]
        return sum(int((each / "schedstat").read_text().split()[0]) for each in ours) / 1e9


@contextlib.contextmanager
def _one_device() -> Iterator[Callable[[int], Job]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        variables = {
            "LD_PRELOAD": str(LIBRARY),
            "LD_LIBRARY_PATH": str(BUILD / "tests/sim"),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "SIMCUDA_MIB": str(DEVICE >> 20),
            "SIMCUDA_NODE": folder,
            "SPILLWAY_SHARE": "on",
            "SPILLWAY_REPORT": "off",
            "SPILLWAY_LOG": "off",
        }

        def start(size: int) -> Job:
            command = [sys.executable, __file__, str(size)]
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True)
            job = Job(running.enter_context(process))
            running.callback(process.kill)
            job.tell("rest")
            return job

        yield start


def _switch(busy: Job, idle: Job, pause: float) -> tuple[float, float]:
    """Returns the modelled seconds of the switch, and those of one copy of what has come back."""
    moved_before = idle.tell("rest")[1]
    time.sleep(pause)
    start = time.monotonic()
    on_host, moved = busy.tell("work")
    busy.wait_for_its_memory()
    agreeing = time.monotonic() - start
    moved = busy.tell("look")[1] + idle.tell("look")[1] - moved - moved_before
    seconds_for_a_byte = CARD / DEVICE / COPY_RATE
    return agreeing + moved * seconds_for_a_byte, on_host * seconds_for_a_byte


def _print_switches(rounds: int) -> None:
    rows = []
    with _one_device() as start:
        idle, busy = start(DEVICE * 3 // 4), start(DEVICE * 3 // 4)
        busy.tell("work")
        busy.wait_for_its_memory()
        for name, pause in ("stops just then", 0.0), ("has been idle for a while", 1.5):
            switches = []
            for _ in range(min(rounds, 5)):
                idle, busy = busy, idle
                switches.append(_switch(busy, idle, pause))
            switch, copy = map(median, zip(*switches))
            rows.append([name, f"{switch:.2f}", f"{copy:.2f}", f"{switch / copy:.1f}"])
    title = "A modelled switch between jobs of 18 GiB on an RTX 4090, where the other job"
    terminal.table([title, "seconds", "one copy", "ratio"], rows)


def _print_crowd(rounds: int) -> None:
    rows, seconds = [], min(rounds, 5)
    with _one_device() as start:
        jobs = [start(DEVICE // CROWD // 2) for _ in range(CROWD)]
        for name, order in ("idle", "rest"), ("copying 100 times a second", "work"):
            for job in jobs:
                job.tell(order)
            before = [job.seconds_of_spillways_threads() for job in jobs]
            time.sleep(seconds)
            used = [job.seconds_of_spillways_threads() - at for job, at in zip(jobs, before)]
            rows.append([name, f"{max(used) / seconds:.2%}"])
    terminal.table([f"{CROWD} sharing processes, each", "of a core in Spillway's threads"], rows)


def print_table(rounds: int) -> None:
    _print_switches(rounds)
    _print_crowd(rounds)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
