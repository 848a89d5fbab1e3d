"""Replays a trace of uses on the simulator, as launches that carry pointers alone.

usage: use_replay.py TRACE SECONDS   prints the last step's figures as JSON
"""

from __future__ import annotations

import ctypes
import functools
import json
import sys
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from use_traces import UseTrace, ranges_in

driver = ctypes.CDLL("libcuda.so.1")
driver.simcuda_kernel.restype = c_void_p
driver.simcuda_bytes_on_host.restype = c_size_t


def call(name: str, *arguments: Any) -> None:
    if result := getattr(driver, name)(*arguments):
        sys.exit(f"{name} gave {result}")


@functools.cache
def kernel_with(pointers: int) -> c_void_p:
    return c_void_p(driver.simcuda_kernel((c_size_t * 1)(8 * pointers), 1, 0))


def on_host(address: int, size: int) -> int:
    return int(driver.simcuda_bytes_on_host(c_uint64(address), c_size_t(size)))


def replay(trace: UseTrace, seconds: float) -> dict[str, float]:
    """The launches are spread evenly over the time."""
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    segments: dict[int, tuple[int, int]] = {}
    used, used_on_host = [0], [0]  # in each step
    start = time.monotonic()
    for number, line in enumerate(trace.lines):
        time.sleep(max(0, start + seconds * number / len(trace.lines) - time.monotonic()))
        kind, *fields = line.split()
        if kind == "a":
            call("cuMemAlloc_v2", byref(base := c_uint64()), c_size_t(int(fields[1])))
            segments[int(fields[0])] = base.value, int(fields[1])
        elif kind == "f":
            call("cuMemFree_v2", c_uint64(segments.pop(int(fields[0]))[0]))
        elif kind == "s":
            used.append(0)
            used_on_host.append(0)
        else:
            ranges = [(segments[each][0] + offset, size) for each, offset, size in ranges_in(line)]
            used[-1] += sum(size for _, size in ranges)
            used_on_host[-1] += sum(on_host(*each) for each in ranges)
            pointers = (c_uint64 * len(ranges))(*(address for address, _ in ranges))
            parameters = (c_void_p * 1)(ctypes.addressof(pointers))
            call("cuLaunchKernel", kernel_with(len(ranges)), *[1] * 6, 0, None, parameters, None)
    spilled = sum(on_host(*each) for each in segments.values())
    last = -trace.steps_that_stand_for_it
    lately = sum(used_on_host[last:]) / sum(used[last:])
    return {"share": used_on_host[-1] / used[-1], "lately": lately, "spilled": spilled}


if __name__ == "__main__":
    print(json.dumps(replay(UseTrace.read(Path(sys.argv[1])), float(sys.argv[2]))))
