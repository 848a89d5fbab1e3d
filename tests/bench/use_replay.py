"""Replays a trace of uses on the simulator in modelled time, as launches that carry pointers alone.

usage: use_replay.py TRACE STEPS

The trace's last steps are repeated until there have been STEPS. Each line on stdin gives the
seconds that the host spends before one step.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_double, c_size_t, c_uint64, c_void_p
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from use_traces import UseTrace, ranges_in

driver = ctypes.CDLL("libcuda.so.1")
driver.simcuda_kernel.restype = c_void_p


def call(name: str, *arguments: Any) -> None:
    if result := getattr(driver, name)(*arguments):
        sys.exit(f"{name} gave {result}")


@functools.cache
def kernel_with(pointers: int) -> c_void_p:
    return c_void_p(driver.simcuda_kernel((c_size_t * 1)(8 * pointers), 1, 0))


def prepare_launch(ranges: list[tuple[int, int]]) -> Callable[[], None]:
    """The library sees only the pointers, and the simulator gets the true ranges."""
    pointers = (c_uint64 * len(ranges))(*(address for address, _ in ranges))
    parameters = (c_void_p * 1)(ctypes.cast(pointers, c_void_p))  # It keeps `pointers` alive.
    arguments = kernel_with(len(ranges)), *[1] * 6, 0, None, parameters, None
    words, count = (c_uint64 * (2 * len(ranges)))(*chain(*ranges)), c_size_t(len(ranges))

    def launch() -> None:
        call("cuLaunchKernel", *arguments)
        driver.simcuda_run_kernel(words, count)

    return launch


class Player:
    def __init__(self) -> None:
        self.bases: dict[int, int] = {}
        self.launches: dict[str, Callable[[], None]] = {}

    def play(self, line: str) -> None:
        if line[0] == "k":
            if line not in self.launches:
                ranges = [(self.bases[each] + at, size) for each, at, size in ranges_in(line)]
                self.launches[line] = prepare_launch(ranges)
            self.launches[line]()
        elif line[0] == "a":
            segment, size = map(int, line.split()[1:])
            call("cuMemAlloc_v2", byref(base := c_uint64()), c_size_t(size))
            self.bases[segment] = base.value
        else:
            call("cuMemFree_v2", c_uint64(self.bases.pop(int(line.split()[1]))))
            self.launches.clear()  # Some of them point into the segment.


def replay(trace: UseTrace, steps: int) -> None:
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    set_up, *recorded = trace.steps
    last = recorded[-trace.steps_that_stand_for_it :]
    repeated = [[line for line in step if line[0] == "k"] for step in last]
    player = Player()
    for number, step in enumerate(islice(chain([set_up], recorded, cycle(repeated)), 1 + steps)):
        if number > 0:
            driver.simcuda_spend_host_time(c_double(float(sys.stdin.readline() or 0)))
        for line in step:
            player.play(line)
        driver.simcuda_end_step()


if __name__ == "__main__":
    replay(UseTrace.read(Path(sys.argv[1])), int(sys.argv[2]))
