"""Costs that must not grow with what a process holds. Each is taken at two sizes."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measure import BUILD, INSTANT, LIBRARY, SIMULATOR
from spillway import terminal


class Case(NamedTuple):
    name: str  # as scaling.cpp knows it
    what: str
    many: int
    driver: str = INSTANT
    variables: tuple[tuple[str, str], ...] = ()


FEW = 1000
FULL_DEVICE = ("SIMCUDA_MIB", "8"), ("SPILLWAY_SPILL_LIMIT", "90%")
MAPPED = (("SPILLWAY_POOL", "mapped"),)
CASES = [
    Case("threads", "a thread's first request, after ended threads", 30_000),
    Case("streams", "a stream's first request, beside live streams", 220_000),
    Case("spilled", "an allocate and free, beside spilled blocks", 10_000, SIMULATOR, FULL_DEVICE),
    Case("query", "cuMemGetInfo under mapped, among live blocks", 100_000, variables=MAPPED),
    Case("retains", "a retain and release, after retains", 100_000, SIMULATOR),
]


def print_table(rounds: int) -> None:
    rows = []
    for case in CASES:
        few, many = ([_run(case, count) for _ in range(rounds)] for count in (FEW, case.many))
        times = [median(nanoseconds for nanoseconds, _ in runs) for runs in (few, many)]
        figures = [f"{times[0]:.0f}", f"{times[1]:.0f}", f"{times[1] / times[0]:.2f}"]
        rows.append([case.what, f"{case.many:,}", *figures, f"{many[0][1] / 1e6:.1f}"])
    header = ["Costs that stay flat", "many", f"ns at {FEW:,}", "ns at many", "ratio", "report MB"]
    terminal.table(header, rows)


def _run(case: Case, count: int) -> tuple[float, int]:
    """The time of the call, and the size of the report at exit."""
    variables = {"LD_LIBRARY_PATH": str(BUILD / "tests" / case.driver), "LD_PRELOAD": LIBRARY}
    variables |= {"SPILLWAY_REPORT": "exit.json", **dict(case.variables)}
    command = [str(BUILD / "bench/scaling"), case.name, str(count)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, timeout=300)
        if done.returncode != 0:
            sys.exit(f"bench: {case.what}: {done.stderr.decode(errors='replace').strip()}")
        return json.loads(done.stdout)["nanoseconds"], Path(folder, "exit.json").stat().st_size
