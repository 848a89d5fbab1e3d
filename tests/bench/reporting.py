"""What call sites and reports cost. Each figure stands beside another from the same run."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from measure import BUILD, DEVICE_BYTES, INSTANT, LIBRARY
from spillway.render import terminal

SITES, MOST_SITES = 256, 1024
MILLION = 1_000_000
PARSE = "import gc, json, sys; gc.disable()\nfor name in sys.argv[1:]: json.load(open(name, 'rb'))"
READ_ROWS = "import csv, sys\nfor row in csv.DictReader(open(sys.argv[1])): pass"

# What is measured, its figure, what it stands beside, and that one's figure.
Row = tuple[str, float, str, float]


def print_table(rounds: int, ranks: int, more: Iterable[Row]) -> None:
    rows = [
        [what, f"{figure:.2f}", f"{other:.2f}", f"{figure / other:.2f}", beside]
        for what, figure, beside, other in (
            _stacks(rounds),
            *_growth(),
            *_stalls(rounds),
            *_showing(ranks),
            _replaying(MILLION if rounds > 1 else 10_000),
            *more,
        )
    ]
    terminal.table(["Reporting", "figure", "other", "ratio", "the other is"], rows)


def _run(arguments: Sequence[object], folder: str, rank: int = 0, **settings: object) -> Any:
    variables = {
        "LD_LIBRARY_PATH": str(BUILD / "tests" / INSTANT),
        "LD_PRELOAD": LIBRARY,
        "SIMCUDA_MIB": str(DEVICE_BYTES >> 20),
        "RANK": str(rank),
        "SPILLWAY_REPORT": "%r.json",
    } | {f"SPILLWAY_{name.upper()}": str(value) for name, value in settings.items()}
    command = [str(BUILD / "bench/reporting"), *map(str, arguments)]
    done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, timeout=300)
    if done.returncode != 0 or done.stderr:  # A warning means that the slower unwinder is in use.
        sys.exit(f"bench: {done.stderr.decode(errors='replace').strip() or done.returncode}")
    return json.loads(done.stdout)


def _figures(arguments: Sequence[object], **settings: Any) -> Any:
    """The program's own, with its reports and the size of the last."""
    with tempfile.TemporaryDirectory() as folder:
        return _run(arguments, folder, **settings) | {
            "reports": [json.loads(path.read_text()) for path in Path(folder).iterdir()],
            "report_bytes": Path(folder, "0.json").stat().st_size,
        }


def _stacks(rounds: int) -> Row:
    added, glibc = [], []
    for _ in range(rounds):
        recording, bare = (_figures(["stacks", SITES, 100_000], stacks=each) for each in (16, 0))
        if [len(site["frames"]) for site in recording["reports"][0]["sites"]] != [16] * SITES:
            raise RuntimeError("the stacks weren't recorded as they should have been")
        added.append(recording["nanoseconds"] - bare["nanoseconds"])
        glibc.append(_figures(["glibc", SITES, 100_000])["nanoseconds"])
    return "us that 16 frames add", median(added) / 1000, "glibc's backtrace", median(glibc) / 1000


def _growth() -> Iterator[Row]:
    many, few = (_figures(["stacks", SITES, each], stacks=16) for each in (MILLION, 100_000))
    for what, key in ("host memory", "host_bytes"), ("report", "report_bytes"):
        yield f"KiB of {what}, a million requests", many[key] / 1024, "a tenth", few[key] / 1024


def _stalls(rounds: int) -> Iterator[Row]:
    """A host pauses a thread now and then, whatever the library does. Hence the median run."""
    for kept, among in (1, ""), (2, " and as many gaps"):
        arguments = ["stall", kept * MILLION, kept, 1]
        dumping, quiet = [], []
        for _ in range(rounds):
            figures = _figures(arguments, stacks=16, interval="100ms")
            if not any(
                report["reason"] == "interval" and report["sites"][0]["number_allocs"] == MILLION
                for report in figures["reports"]
            ):
                raise RuntimeError("no report was written while the blocks were live")
            dumping.append(figures["milliseconds"])
            quiet.append(_figures(arguments, stacks=16)["milliseconds"])
        what = f"ms of the longest request, dumping a million blocks{among}"
        yield what, median(dumping), "no dump", median(quiet)


def _showing(ranks: int) -> Iterator[Row]:
    for sites in SITES, MOST_SITES:
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(ranks):
                _run(["stacks", sites, 1], folder, rank, stacks=16)
            reports = list(Path(folder).iterdir())
            shown = _cost([BUILD / "bin/spillway", "show", folder], f"{ranks} ranks on 1 host")
            parsed = _cost(["-c", PARSE, *reports], "")
        for unit, ours, theirs in zip(["s", "MB"], shown, parsed):
            what = f"{unit} for show on {ranks} ranks of {sites:,} sites"
            yield what, ours, "Python's json.load of each", theirs


def _replaying(rows: int) -> Row:
    """Sizes from 256 bytes to 16 MiB, freed in no order."""
    chance = random.Random(1)
    live: list[str] = []
    with tempfile.NamedTemporaryFile("w") as trace:
        print("Thread,Time,Action,Pointer,Size,Stream", file=trace)
        for row in range(1, rows + 1):
            if len(live) == rows // 50 or (live and chance.random() < 0.3):
                print(f"1,12:00:00.000000,free,{live.pop(chance.randrange(len(live)))}", file=trace)
            else:
                live.append(f"{row << 24:#x},{int(2 ** chance.uniform(8, 24))},0x0")
                print(f"1,12:00:00.000000,allocate,{live[-1]}", file=trace)
        trace.flush()
        ours, _ = _cost([BUILD / "bin/spillway", "replay", trace.name], "smallest device")
        theirs, _ = _cost(["-c", READ_ROWS, trace.name], "")
    return f"s for replay of {rows:,} rows", ours, "Python's csv.DictReader", theirs


def _cost(python_arguments: Sequence[str | Path], expected: str) -> tuple[float, float]:
    """Seconds, and the peak of resident megabytes."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *python_arguments], stdout=subprocess.PIPE) as process:
        output = os.fsdecode(process.stdout.read() if process.stdout else b"")
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0 or expected not in output:
        raise RuntimeError(f"it failed, or its output lacks {expected!r}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / MILLION
