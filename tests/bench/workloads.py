"""What the benchmark replays: recorded traces, or seeded stand-ins where there are none."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from pathlib import Path

from spillway.readers import trace
from spillway.readers.trace import Trace


def recorded(paths: list[Path]) -> dict[str, Trace]:
    """A folder stands for the traces in it."""
    files = [
        file
        for path in paths
        for file in (sorted(path.glob("*.csv*")) if path.is_dir() else [path])
    ]
    return {file.name.partition(".csv")[0]: trace.read(str(file)) for file in files}


def generated() -> dict[str, Trace]:
    return {f"generated_{make.__name__}": _Program().run(make) for make in (training, services)}


def shortened(whole: Trace, requests: int) -> Trace:
    result = Trace()
    for slot, size in zip(whole.steps[::2], whole.steps[1::2]):
        if size == 0:
            result.free(slot, 0)
        elif result.requests == requests:
            break
        else:
            result.allocate(slot, size, 0)
    result.finish()
    return result


class _Program:
    def __init__(self) -> None:
        self.random = random.Random(1)
        self._trace = Trace()
        self._pointers = itertools.count(1)

    def allocate(self, size: float) -> int:
        pointer = next(self._pointers)
        self._trace.allocate(pointer, 1 + int(size), 0)
        return pointer

    def free(self, pointer: int) -> None:
        self._trace.free(pointer, 0)

    def run(self, make: Callable[[_Program], None]) -> Trace:
        make(self)
        self._trace.finish()
        return self._trace


def training(program: _Program) -> None:
    """Weights that stay, and activations of a varying batch that are freed in reverse."""
    widths = [program.random.choice([1, 3, 4, 16]) * 16_000 for _ in range(60)]
    for width in widths:
        program.allocate(width * 40)
    for _ in range(30):
        batch = program.random.randint(40, 128)
        saved = []
        for width in widths:
            scratch = program.allocate(width)
            saved.append(program.allocate(width * batch))
            program.free(scratch)
        for width, activation in zip(reversed(widths), reversed(saved)):
            gradient = program.allocate(width * batch)
            program.free(activation)
            program.free(gradient)


def services(program: _Program) -> None:
    """Sizes that never repeat, freed in no order."""
    live: list[int] = []
    for _ in range(6000):
        live.append(program.allocate(2 ** program.random.uniform(8, 25)))
        if len(live) > 300:
            program.free(live.pop(program.random.randrange(len(live))))
