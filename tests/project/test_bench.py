"""The benchmark runs, and counts rightly. No test judges a time."""

import json
import sys

import pytest

from harness import BUILD, ROOT, MiB, run
from timed_runs import BEST, Case, run_case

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
    assert "while sampling" in done.stdout and "wide_layers, 1.5" in done.stdout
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


def test_modelled_speeds_repeat_exactly_and_rank_the_placements():
    case = Case("recorded", "wide_layers", outgrown_by=1.5, pace="noisy", steps=8)
    order, again, best = (run_case(case, each) for each in ("order", "order", BEST))
    assert order.steps == again.steps and len(order.steps) == 8
    assert 0 < order.settled_speed < best.settled_speed < 1
    assert [each.host_seconds for each in order.steps] == pytest.approx(
        [each.host_seconds for each in best.steps]
    )


def test_a_job_that_fits_has_the_speed_of_a_roomy_device():
    case = Case("recorded", "wide_layers", outgrown_by=0.5, steps=4)
    assert [run_case(case, each).whole_speed for each in ("order", BEST)] == pytest.approx([1, 1])


@pytest.mark.parametrize(
    "words", [["recorded", "nothing"], ["--placements=newest"], ["--outgrown-by=0"], ["--set=A"]]
)
def test_a_bad_option_for_the_speeds_is_named(words, tmp_path):
    command = [sys.executable, ROOT / "tests/bench/speeds.py", *words]
    said = run(command, tmp_path, status=2, **OPTIONS).stderr.splitlines()[-1]
    assert words[-1].partition("=")[0] in said


def test_a_broken_trace_ends_it_with_a_line(tmp_path):
    (tmp_path / "bad.csv").write_text("nothing\n")
    assert "bad.csv: line 1" in run([*BENCH, "bad.csv"], tmp_path, status=1, **OPTIONS).stderr
