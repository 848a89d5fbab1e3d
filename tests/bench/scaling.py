"""Costs that must not grow with what a process holds. Each is taken at two sizes."""

from __future__ import annotations

from statistics import median
from typing import NamedTuple

from measure import BUILD, INSTANT, LIBRARY, SIMULATOR, figures_of
from spillway.render import terminal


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
    command = [BUILD / "bench/scaling", case.name, str(count)]
    variables = {"LD_PRELOAD": LIBRARY, **dict(case.variables)}
    figures, report = figures_of(command, case.driver, variables)
    return figures["nanoseconds"], len(report)
