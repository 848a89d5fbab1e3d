"""The stages that measure. Their figures go into the results."""

import json
import sys

import pytest

from check_spilling import print_free_bytes
from comparing import OWN_PATH, busiest_device, need_kernels, output_alone, program, python_job
from harness import BUILD, PAGE_SOURCES, ROOT, TIERS, MiB, play, reports, run


@pytest.mark.parametrize("tier", TIERS)
def test_bandwidth(tier, tmp_path, record_property):
    on_the_device = float(output_alone(program("bandwidth")))
    spilled = float(run(program("bandwidth"), tmp_path, spill=tier, device_limit=0).stdout)
    figures = {"device": on_the_device, tier: spilled, "ratio": round(on_the_device / spilled, 1)}
    record_property("gigabytes a second", json.dumps(figures))
    assert busiest_device(tmp_path)["bytes_spilled_peak"] == 256 * MiB


def test_moves_of_managed_memory(record_property):
    """The program itself checks that the moved blocks keep their content."""
    figures = json.loads(output_alone(program("moves")))
    record_property("moves", json.dumps(figures))
    for move in "to the host", "to the device", "both ways":
        assert figures[f"{move}, under a kernel"]["gigabytes a second"] > 0
    assert figures["discard"]["ms"] > 0


def test_a_gemm_with_one_operand_on_each_tier(record_property):
    """The program itself checks that every tier gives the same product."""
    figures = json.loads(output_alone(program("gemm")))
    record_property("milliseconds", json.dumps(figures))
    assert all(times["device"] > 0 and set(times) & set(TIERS) for times in figures.values())


def test_timing(tmp_path, record_property):
    alone = json.loads(output_alone(program("timing")))
    pooled = json.loads(run(program("timing"), tmp_path).stdout)
    figures = {"idle synchronise": alone.pop("idle synchronise")}
    for size, plain in alone.items():
        ours = pooled[size]["cudaMalloc"]
        ratios = {f"Spillway / {name}": round(ours / time, 3) for name, time in plain.items()}
        figures[f"{size} bytes"] = {**plain, "Spillway": ours, **ratios}
    record_property("microseconds", json.dumps(figures))
    (report,) = reports(tmp_path).values()
    assert report["devices"][0]["pools"]["small"]["pages_peak"] == 1


def test_a_training_step_by_placement(tmp_path, record_property):
    need_kernels()
    command = python_job("pytorch/jobs.py", "time_a_step", "5", needs=["torch"])
    seconds = {"plain CUDA": float(output_alone(command))}
    for placement in "order", "auto", "use":
        for limit in "none", "512M":
            done = run(
                command,
                tmp_path,
                placement=placement,
                device_limit=limit,
                report=f"{placement}-{limit}.json",
                **OWN_PATH,
            )
            seconds[f"{placement}, limit {limit}"] = float(done.stdout)
            assert ("spills to" in done.stderr) == (limit != "none")
            assert "falls back to SPILLWAY_PLACEMENT=order" not in done.stderr
    record_property("seconds", json.dumps(seconds))


def test_benchmark(tmp_path, record_property):
    free = play(print_free_bytes, tmp_path, preload=False).stdout.strip()
    bench = [sys.executable, ROOT / "tests/bench/bench.py", "--json=figures.json"]
    bench += ROOT.glob("traces")  # Those that came in the bundle.
    packages = f"{BUILD}/lib/python:{BUILD}/lib/spillway"  # The second has rich.
    options = {"preload": False, "PYTHONPATH": packages, "timeout": 150}
    table = run([*bench, "--installed-driver", free], tmp_path, **options).stdout
    figures = json.loads((tmp_path / "figures.json").read_text())
    record_property("nanoseconds", json.dumps(figures["nanoseconds"]))
    record_property("table", json.dumps(table.splitlines()))
    ours = {f"Spillway, {value}" for value in ["deferred", *PAGE_SOURCES]}
    assert {"Spillway", *ours, "RMM", "cudaMallocAsync"} < set(figures["time"])
