"""Traces of which bytes each of a job's operators uses. One line is one event:

a ID BYTES              a segment was taken from cudaMalloc
f ID                    and given back
k ID:OFFSET:BYTES ...   an operator, and the ranges that it uses
s                       a step begins; what comes before the first is set-up
"""

from __future__ import annotations

import lzma
from collections import Counter
from pathlib import Path
from typing import NamedTuple

GRANULE = 2 << 20
OWN = Path(__file__).resolve().parent / "use-traces"
MODELS = OWN / "models"
OTHERS = Path(__file__).resolve().parents[3] / "shared" / "use-traces"
OUTGROWN_BY = 1.2, 1.5


class UseTrace(NamedTuple):
    name: str
    lines: list[str]

    @classmethod
    def read(cls, path: Path) -> UseTrace:
        return cls(
            path.name.partition(".")[0], lzma.decompress(path.read_bytes()).decode().splitlines()
        )

    @property
    def steps(self) -> list[list[str]]:
        """The lines of the set-up, and then those of each step."""
        steps: list[list[str]] = [[]]
        for line in self.lines:
            if line == "s":
                steps.append([])
            else:
                steps[-1].append(line)
        return steps

    @property
    def last_step(self) -> list[str]:
        return self.lines[len(self.lines) - self.lines[::-1].index("s") :]

    @property
    def steps_that_stand_for_it(self) -> int:
        """How many of the last. Where steps differ, no single one is the job's share."""
        return 6 if self.name.startswith("varying") else 1

    def segments(self) -> tuple[dict[int, int], int]:
        """Those that are held at the end, and the most bytes that were."""
        held: dict[int, int] = {}
        peak = 0
        for kind, *fields in (line.split() for line in self.lines if line[0] in "af"):
            if kind == "a":
                held[int(fields[0])] = int(fields[1])
            else:
                del held[int(fields[0])]
            peak = max(peak, sum(held.values()))
        return held, peak

    def device(self, outgrown_by: float) -> int:
        return int(self.segments()[1] / outgrown_by) // GRANULE * GRANULE

    def best_share(self, spilled: int) -> float:
        """Of the last step's bytes, with so many on the host and those the truly coldest."""
        used: Counter[tuple[int, int]] = Counter()
        for segment, start, size in (each for line in self.last_step for each in ranges_in(line)):
            for at in range(start // GRANULE * GRANULE, start + size, GRANULE):
                used[segment, at] += min(at + GRANULE, start + size) - max(at, start)
        held, _ = self.segments()
        heats = sorted(
            used[each, at] for each, size in held.items() for at in range(0, size, GRANULE)
        )
        return sum(heats[: spilled // GRANULE]) / sum(used.values())


def ranges_in(line: str) -> list[list[int]]:
    return [list(map(int, word.split(":"))) for word in line.split()[1:] if line[0] == "k"]


def traces_in(folder: Path) -> list[UseTrace]:
    return [UseTrace.read(path) for path in sorted(folder.glob("*.txt.xz"))]
