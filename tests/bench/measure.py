"""Takes the benchmark's figures. Each run of an allocator is a process of its own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from spillway.commands.replay import smallest_device
from spillway.readers.trace import Trace

BUILD = Path(__file__).resolve().parents[2] / "build"
LIBRARY = str(BUILD / "lib/libspillway.so")
DEVICE_BYTES = 80 << 30

INSTANT, SIMULATOR, NO_CONTEXT_EVENTS, INSTALLED = "sim-instant", "sim", "sim-cuda11", ""


class Contender(NamedTuple):
    name: str
    allocator: str
    variables: tuple[tuple[str, str], ...] = ()


def _spillway(variable: str, value: str) -> Contender:
    return Contender(f"Spillway, {value}", "driver", (*SPILLWAY.variables, (variable, value)))


SPILLWAY = Contender("Spillway", "driver", (("LD_PRELOAD", LIBRARY),))
DEFERRED = _spillway("SPILLWAY_FREE", "deferred")
PAGE_SOURCES = [_spillway("SPILLWAY_POOL", "mapped"), _spillway("SPILLWAY_POOL", "async")]
RMM = Contender("RMM", "rmm")
CUB = Contender("CUB", "cub")
NO_POOL = Contender("No pool", "driver")
ASYNC = Contender("cudaMallocAsync", "async")
HOOKED_ASYNC = Contender("cudaMallocAsync under Spillway", "async", SPILLWAY.variables)


class Refused(Exception):
    """The allocator didn't finish."""


def figures_of(command: Sequence[Any], driver: str, variables: dict[str, str]) -> tuple[Any, bytes]:
    """What the program prints as JSON, and its report at exit if it ran under Spillway."""
    ours = {"LD_LIBRARY_PATH": str(BUILD / "tests" / driver), "SPILLWAY_REPORT": "exit.json"}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command, env=variables | ours, cwd=folder, capture_output=True, timeout=300
        )
        if done.returncode != 0:
            sys.exit(f"bench: {command[1]}: {done.stderr.decode(errors='replace').strip()}")
        report = Path(folder, "exit.json")
        return json.loads(done.stdout), report.read_bytes() if "LD_PRELOAD" in variables else b""


def contest(
    contender: Contender,
    driver: str,
    arguments: Sequence[object],
    steps: bytes = b"",
    size: int = DEVICE_BYTES,
) -> Any:
    """The program's figures, and under "spilled" whether Spillway's report says so."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SPILLWAY_", "LD_PRELOAD"))
    }
    if driver != INSTALLED:
        variables = {
            "LD_LIBRARY_PATH": str(BUILD / "tests" / driver),
            "SIMCUDA_MIB": str(size >> 20),
        }
    command = [str(BUILD / "gpu/contest"), contender.allocator, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command,
            input=steps,
            env=variables | dict(contender.variables),
            cwd=folder,
            capture_output=True,
            timeout=300,
        )
        reports = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    if done.returncode != 0:
        said = done.stderr.decode(errors="replace").strip()
        raise Refused(f"{contender.name} gave status {done.returncode}: {said}")
    devices = [device for report in reports for device in report["devices"]]
    if bool(devices) != ("LD_PRELOAD" in dict(contender.variables)):
        raise RuntimeError(f"{contender.name}: the library wasn't preloaded as it should have been")
    return json.loads(done.stdout) | {
        "spilled": any(each["pools"]["spill"]["pages_peak"] for each in devices)
    }


def nanoseconds(
    contenders: Sequence[Contender], trace: Trace, driver: str, threads: int, rounds: int
) -> dict[str, float]:
    """For an allocate and free. The contenders take short turns, as a host's speed drifts."""
    steps, size = trace.steps.tobytes(), threads * _roomy(trace)
    turns = [
        [
            contest(each, driver, ["time", threads, 0.02], steps, size)["nanoseconds"]
            for each in contenders
        ]
        for _ in range(rounds)
    ]
    return {each.name: geometric_mean(times) for each, times in zip(contenders, zip(*turns))}


def memory(contender: Contender, trace: Trace, driver: str = SIMULATOR) -> dict[str, Any]:
    """Counts from cold starts. "tight" is None if the trace doesn't fit that device."""
    steps = trace.steps.tobytes()

    def attempt(size: int) -> Any:
        try:
            figures = contest(contender, driver, ["once"], steps, size)
        except Refused:
            return None
        return None if figures["spilled"] else figures

    roomy = contest(contender, driver, ["once"], steps, _roomy(trace))
    tight = attempt(trace.peak_live * 115 // 100)
    smallest = smallest_device(lambda size: attempt(size) is not None, trace.peak_live)
    # A peer's events would count as calls too, and say nothing about its pages.
    calls = {
        "calling": roomy["calling_requests"] / trace.requests,
        "calls": 100 * roomy["calls"] / trace.requests,
    }
    return (calls if contender.variables and driver == SIMULATOR else {}) | {
        "held": roomy["peak_held"] / trace.peak_live,
        "smallest": smallest and smallest / trace.peak_live,
        "driver": roomy["driver_allocs"] / trace.requests,
        "tight": tight and tight["driver_allocs"] / trace.requests,
    }


def _roomy(trace: Trace) -> int:
    return max(DEVICE_BYTES, trace.peak_live * 3 // 2)


def crowd(order: str, rounds: int) -> dict[str, float]:
    """A million live blocks, against a thousand and against RMM with a million."""
    runs = (SPILLWAY, 1000), (SPILLWAY, 1_000_000), (RMM, 1_000_000)
    turns = [
        [contest(each, INSTANT, ["crowd", blocks, order, 0.3]) for each, blocks in runs]
        for _ in range(rounds)
    ]
    few, many, rmm = (geometric_mean(run["nanoseconds"] for run in each) for each in zip(*turns))
    host_bytes = max(turn[1]["host_bytes"] for turn in turns)
    return {"ratio": many / few, "to_rmm": many / rmm, "host_bytes": host_bytes}


def start_up_milliseconds(rounds: int) -> float:
    """What the preload adds to a process that never uses CUDA."""

    def seconds(**variables: str) -> float:
        start = time.perf_counter()
        subprocess.run(["/bin/true"], env=variables, check=True)
        return time.perf_counter() - start

    return 1000 * median(seconds(LD_PRELOAD=LIBRARY) - seconds() for _ in range(50 * rounds))
