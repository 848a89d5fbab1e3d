"""The benchmark runs, and counts rightly. No test judges a time."""

import json
import sys

import pytest

from harness import BUILD, ROOT, MiB, run

BENCH = [sys.executable, ROOT / "tests/bench/bench.py", "--rounds=1", "--json=figures.json"]
OPTIONS = {"preload": False, "PYTHONPATH": BUILD / "lib/python", "timeout": 300}


@pytest.mark.clients  # It builds and runs RMM and CUB.
def test_it_prints_tables_and_draws_a_chart(tmp_path):
    rows = [f"1,t,{action},0x1,{3 * MiB},0" for _ in range(500) for action in ("allocate", "free")]
    (tmp_path / "loop.csv").write_text("\n".join(["Thread,Time,Action,Pointer,Size,Stream", *rows]))
    done = run(
        [*BENCH, "--ranks=2", "--chart=c.png", "loop.csv"],
        tmp_path,
        MPLCONFIGDIR=tmp_path,
        **OPTIONS,
    )
    assert "simulated driver" in done.stdout and "A million live blocks" in done.stdout
    assert "a stream's first request, beside live streams" in done.stdout
    assert "while sampling" in done.stdout and "accumulation, 1.5" in done.stdout
    assert "show on 2 ranks of 1,024 sites" in done.stdout
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")

    figures = json.loads((tmp_path / "figures.json").read_text())
    ours = {f"Spillway, {value}" for value in ("deferred", "mapped", "async")}
    async_calls = "cudaMallocAsync", "cudaMallocAsync under Spillway"
    assert set(figures["time"]) == {"Spillway", *ours, "RMM", "CUB", "No pool", *async_calls}
    assert "ns to an async allocate and free" in done.stdout
    shares = {name: each["loop"] for name, each in figures["driver"].items()}
    assert shares.pop("No pool") == shares.pop("Spillway, async") == 1
    assert shares.pop("Spillway, mapped") == 17 / 500  # eleven blocks' worth of granules
    assert set(shares.values()) == {1 / 500}
    calling = {name: each["loop"] for name, each in figures["calling"].items()}
    assert calling == {"Spillway": 1 / 500, "Spillway, mapped": 1 / 500, "Spillway, async": 1}
    assert figures["held"]["CUB"]["loop"] == figures["smallest"]["No pool"]["loop"] == 4 / 3


def test_a_broken_trace_ends_it_with_a_line(tmp_path):
    (tmp_path / "bad.csv").write_text("nothing\n")
    assert "bad.csv: line 1" in run([*BENCH, "bad.csv"], tmp_path, status=1, **OPTIONS).stderr
