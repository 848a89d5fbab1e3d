"""What tensor events and watching cost. Each figure stands beside another from the same run."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from statistics import median

from measure import BUILD, INSTANT, LIBRARY
from reporting import Row

PYTORCH = BUILD / "deps/pytorch/bin/python"
SCRIPT = BUILD.parent / "tests/pytorch/time_tensors.py"


def _output(command: Sequence[object], drivers: Sequence[str], stacks: int | None) -> bytes:
    """With no `stacks` it runs alone."""
    variables = {
        "LD_LIBRARY_PATH": ":".join(str(BUILD / "tests" / each) for each in drivers),
        "LD_PRELOAD": "" if stacks is None else LIBRARY,
        "SPILLWAY_STACKS": str(stacks),
        "SPILLWAY_REPORT": "off",
    }
    return subprocess.check_output(list(map(str, command)), env=variables, timeout=300)


def events(rounds: int) -> Iterator[Row]:
    def nanoseconds(stacks: int | None) -> float:
        command = [BUILD / "bench/tensor_events", 2_000_000]
        runs = (_output(command, [INSTANT], stacks) for _ in range(rounds))
        return float(median(json.loads(each)["nanoseconds"] for each in runs))

    yield "ns of a tensor event, stacks off", nanoseconds(0), "the call alone", nanoseconds(None)


def under_pytorch(rounds: int) -> Iterator[Row]:
    """A tensor is two events, of which the first has the stack."""
    if not (BUILD / "tests/pytorch/libcudart.so.13").exists():
        print("bench: PyTorch is left out; `make pytorch` installs it", file=sys.stderr)
        return
    ways = [(None, []), (32, []), (None, ["all"]), (None, ["python"])]
    times = [
        [
            float(_output([PYTORCH, SCRIPT, *history], ["pytorch", "sim"], stacks))
            for stacks, history in ways
        ]
        for _ in range(rounds)
    ]
    alone, ours, by_default, python_only = (min(each) / 1000 for each in zip(*times))
    what = "us that 32 frames add to a tensor"
    yield what, ours - alone, "_record_memory_history()", by_default - alone
    yield what, ours - alone, "the same with Python's frames alone", python_only - alone


def watching(rounds: int) -> Iterator[Row]:
    def nanoseconds(is_watched: bool) -> float:
        with contextlib.ExitStack() as running:
            if is_watched:
                command = [sys.executable, str(BUILD / "bin/spillway"), "top"]
                watcher = running.enter_context(
                    subprocess.Popen(command, stdout=subprocess.DEVNULL)
                )
                running.callback(watcher.terminate)
            figures = _output(
                [BUILD / "bench/reporting", "stacks", 1, 6_000_000 * rounds], [INSTANT], 0
            )
        return float(json.loads(figures)["nanoseconds"])

    watched, unwatched = zip(*((nanoseconds(True), nanoseconds(False)) for _ in range(rounds)))
    yield "ns to allocate and free, under `top`", min(watched), "unwatched", min(unwatched)
