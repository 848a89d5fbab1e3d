"""The share of a step's bytes that lies on the host, by placement, and what a launch costs."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from statistics import mean, median
from typing import Any

from measure import BUILD, INSTANT, LIBRARY, SIMULATOR, figures_of
from spillway.render import terminal
from use_traces import MODELS, OTHERS, OUTGROWN_BY, OWN, UseTrace

REPLAY = Path(__file__).with_name("use_replay.py")


def _replay(path: Path, seconds: float, variables: dict[str, str]) -> Any:
    """The true figures, and the report's estimate."""
    figures, report = figures_of([sys.executable, REPLAY, path, str(seconds)], SIMULATOR, variables)
    return figures | {"estimate": json.loads(report)["devices"][0]["host_share_estimate"]}


def _shares(path: Path, outgrown_by: float, seconds: float) -> list[float]:
    trace = UseTrace.read(path)
    machine = {"LD_PRELOAD": LIBRARY, "SIMCUDA_MIB": str(trace.device(outgrown_by) >> 20)}
    machine |= {"SPILLWAY_POOL": "off"}  # As for PyTorch, whose segments these are.
    order = _replay(path, seconds / 2, machine | {"SPILLWAY_PLACEMENT": "order"})
    use = _replay(path, seconds, machine | {"SPILLWAY_PLACEMENT": "use"})
    miss = max(
        abs(each["estimate"] - each["lately"]) / max(each["lately"] / 3, 0.02)
        for each in (order, use)
    )
    best = trace.best_share(use["spilled"])
    return [order["share"], order["estimate"], use["share"], use["estimate"], best, miss]


def print_shares(seconds: float, most_traces: int | None) -> None:
    for folder in OTHERS, OWN, MODELS:
        cases = [
            (path, by)
            for path in sorted(folder.glob("*.txt.xz"))[:most_traces]
            for by in OUTGROWN_BY
        ]
        shares = {
            f"{path.name.partition('.')[0]}, {by}": _shares(path, by, seconds) for path, by in cases
        }
        if shares:
            shares["mean"] = list(map(mean, zip(*shares.values())))
        rows = [[name, *(f"{each:.1%}" for each in row)] for name, row in shares.items()]
        header = [
            "Bytes on the host: trace, outgrown by",
            "order",
            "estimate",
            "use",
            "estimate",
            "best",
            "error / allowed",
        ]
        terminal.table(header, rows)


def print_launches(rounds: int) -> None:
    preloaded = {"LD_PRELOAD": LIBRARY, "SIMCUDA_FEATURES": "managed", "SPILLWAY_PLACEMENT": "use"}
    cases = {
        "alone": {},
        "on a roomy device": preloaded,
        "while sampling": preloaded | {"SPILLWAY_DEVICE_LIMIT": "48M"},
    }
    command = [BUILD / "bench/scaling", "launches", "1000"]
    turns = [
        [figures_of(command, INSTANT, each)[0]["nanoseconds"] for each in cases.values()]
        for _ in range(rounds)
    ]
    times = [median(each) for each in zip(*turns)]
    rows = [[name, f"{time:.1f}", f"{time - times[0]:.1f}"] for name, time in zip(cases, times)]
    terminal.table(["A launch with four pointers in 128 bytes", "ns", "ns more"], rows)
