"""What a launch costs the host, by placement."""

from __future__ import annotations

from statistics import median

from measure import BUILD, INSTANT, LIBRARY, figures_of
from spillway.render import terminal


def print_launches(rounds: int) -> None:
    preloaded = {"LD_PRELOAD": LIBRARY, "SIMCUDA_FEATURES": "managed"}
    by_use = preloaded | {"SPILLWAY_PLACEMENT": "use"}
    cases = {
        "alone": {},
        "by default, on a roomy device": preloaded,
        "by use, on a roomy device": by_use,
        "by use, while sampling": by_use | {"SPILLWAY_DEVICE_LIMIT": "48M"},
    }
    command = [BUILD / "bench/scaling", "launches", "1000"]
    turns = [
        [figures_of(command, INSTANT, each)[0]["nanoseconds"] for each in cases.values()]
        for _ in range(rounds)
    ]
    times = [median(each) for each in zip(*turns)]
    rows = [[name, f"{time:.1f}", f"{time - times[0]:.1f}"] for name, time in zip(cases, times)]
    terminal.table(["A launch with four pointers in 128 bytes", "ns", "ns more"], rows)
