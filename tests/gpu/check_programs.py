"""Real CUDA programs print the same with Spillway as without it. They need a GPU."""

import shutil
import sys

import pytest

from comparing import assert_same_output, program
from harness import BUILD, PAGE_SOURCES, TIERS, run, spillway


@pytest.mark.parametrize("pool", ["adaptive", "exclusive"])
@pytest.mark.parametrize("name", ["kernels", "thrust", "cublas", "cufft", "graphs", "ipc"])
def test_pooled(name, pool, tmp_path):
    device = assert_same_output(program(name), tmp_path, pool=pool)
    assert device["requests"] > 0 and device["bytes_spilled_peak"] == 0


@pytest.mark.parametrize("pool", PAGE_SOURCES)
@pytest.mark.parametrize("name", ["kernels", "thrust", "cublas", "cufft", "graphs"])
def test_other_page_sources(name, pool, tmp_path):
    device = assert_same_output(program(name), tmp_path, pool=pool)
    assert device["pools"][pool]["pages_peak"] > 0 and device["bytes_spilled_peak"] == 0


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("name", ["thrust", "cublas", "cufft", "graphs"])
def test_spilled(name, tier, tmp_path):
    device = assert_same_output(program(name), tmp_path, spill=tier, device_limit="16M")
    assert device["spill_tier"] == tier and device["bytes_spilled_peak"] > 0


def test_call_sites_pass_through_the_real_runtime(tmp_path):
    if shutil.which("addr2line") is None:
        pytest.skip("binutils is not installed")
    assert_same_output(program("kernels"), tmp_path, stacks=16, report="r.json")
    done = spillway(tmp_path, "export", "r.json", "--format=folded", "--weight=requests")
    stacks = [line.split(";") for line in done.stdout.splitlines()]
    assert stacks and all("main at" in each[0] and "common.h" in each[-1] for each in stacks)


def test_pooling_is_off_under_compute_sanitizer(tmp_path):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("compute-sanitizer is not installed")
    launcher = [sys.executable, BUILD / "bin" / "spillway", "run", "--"]
    command = ["compute-sanitizer", "--error-exitcode=3", *launcher, *program("graphs")]
    assert "pooling is off" in run(command, tmp_path, preload=False).stderr
