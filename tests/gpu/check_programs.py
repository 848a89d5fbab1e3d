"""Real CUDA programs print the same with Spillway as without it. They need a GPU."""

import functools
import importlib.util
import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from harness import BUILD, PAGE_SOURCES, ROOT, TIERS, MiB, play, reports, run, spillway

PROGRAMS = BUILD / "gpu"
FRAMEWORKS = Path(__file__).with_name("frameworks.py")


@functools.cache
def output_alone(command):
    with tempfile.TemporaryDirectory() as folder:
        done = run(command, folder, status=None, preload=False)
    if "error while loading shared libraries" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0 and done.stdout, f"it fails without Spillway: {done.stderr}"
    return done.stdout


def assert_same_output(command, folder, **options):
    """Returns the figures of the process that made the most requests."""
    expected = output_alone(command)
    assert run(command, folder, **options).stdout == expected
    at_exit = [report for report in reports(folder).values() if report["reason"] == "exit"]
    devices = [device for report in at_exit for device in report["devices"]]
    assert devices, "no request went through Spillway"
    return max(devices, key=lambda device: device["requests"])


@pytest.mark.parametrize("pool", ["adaptive", "exclusive"])
@pytest.mark.parametrize("name", ["kernels", "thrust", "cublas", "cufft", "graphs", "ipc"])
def test_pooled(name, pool, tmp_path):
    device = assert_same_output((PROGRAMS / name,), tmp_path, pool=pool)
    assert device["requests"] > 0 and device["bytes_spilled_peak"] == 0


@pytest.mark.parametrize("pool", PAGE_SOURCES)
@pytest.mark.parametrize("name", ["kernels", "thrust", "cublas", "cufft", "graphs"])
def test_other_page_sources(name, pool, tmp_path):
    device = assert_same_output((PROGRAMS / name,), tmp_path, pool=pool)
    assert device["pools"][pool]["pages_peak"] > 0 and device["bytes_spilled_peak"] == 0


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("name", ["kernels", "thrust", "cublas", "cufft", "graphs"])
def test_spilled(name, tier, tmp_path):
    device = assert_same_output((PROGRAMS / name,), tmp_path, spill=tier, device_limit="16M")
    assert device["spill_tier"] == tier and device["bytes_spilled_peak"] > 0


def test_call_sites_pass_through_the_real_runtime(tmp_path):
    if shutil.which("addr2line") is None:
        pytest.skip("binutils is not installed")
    assert_same_output((PROGRAMS / "kernels",), tmp_path, stacks=16, report="r.json")
    done = spillway(tmp_path, "export", "r.json", "--format=folded", "--weight=requests")
    stacks = [line.split(";") for line in done.stdout.splitlines()]
    assert stacks and all("main at" in each[0] and "common.h" in each[-1] for each in stacks)


def framework(job):
    if importlib.util.find_spec(package := job.split("_")[0]) is None:
        pytest.skip(f"{package} is not installed")
    return sys.executable, FRAMEWORKS, job


@pytest.mark.parametrize("job", ["torch_job", "cupy_job"])
def test_a_framework_empties_its_cache_and_then_spills(job, tmp_path):
    device = assert_same_output(framework(job), tmp_path, device_limit="512M")
    assert device["refusals"] > 0 and 0 < device["bytes_spilled_peak"] < 800 * MiB


def test_pytorch_shares_tensors_with_another_process(tmp_path):
    assert assert_same_output(framework("torch_sharing"), tmp_path)["requests"] > 0


def test_pooling_is_off_under_compute_sanitizer(tmp_path):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("compute-sanitizer is not installed")
    launcher = [sys.executable, BUILD / "bin" / "spillway", "run", "--"]
    command = ["compute-sanitizer", "--error-exitcode=3", *launcher, PROGRAMS / "graphs"]
    assert "pooling is off" in run(command, tmp_path, preload=False).stderr


def test_timing(tmp_path, record_property):
    alone = json.loads(output_alone((PROGRAMS / "timing",)))
    pooled = json.loads(run([PROGRAMS / "timing"], tmp_path).stdout)
    figures = {"idle synchronise": alone.pop("idle synchronise")}
    for size, plain in alone.items():
        ours = pooled[size]["cudaMalloc"]
        ratios = {f"Spillway / {name}": round(ours / time, 3) for name, time in plain.items()}
        figures[f"{size} bytes"] = {**plain, "Spillway": ours, **ratios}
    record_property("microseconds", json.dumps(figures))
    (report,) = reports(tmp_path).values()
    assert report["devices"][0]["pools"]["small"]["pages_peak"] == 1


def print_free_bytes(cuda):
    print(cuda.free_bytes())


def test_benchmark(tmp_path, record_property):
    free = play(print_free_bytes, tmp_path, preload=False).stdout.strip()
    bench = [sys.executable, ROOT / "tests/bench/bench.py", "--json=figures.json"]
    options = {"preload": False, "PYTHONPATH": BUILD / "lib/python", "timeout": 150}
    table = run([*bench, "--installed-driver", free], tmp_path, **options).stdout
    figures = json.loads((tmp_path / "figures.json").read_text())
    record_property("nanoseconds", json.dumps(figures["nanoseconds"]))
    record_property("table", json.dumps(table.splitlines()))
    ours = {f"Spillway, {value}" for value in ["deferred", *PAGE_SOURCES]}
    assert {"Spillway", *ours, "RMM", "cudaMallocAsync"} < set(figures["time"])
