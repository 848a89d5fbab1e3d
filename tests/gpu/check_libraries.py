"""The frameworks' own kernels on each tier's memory, and their habits."""

import pytest

from comparing import OWN_PATH, assert_same_output, need_kernels, output_alone, python_job
from harness import TIERS, MiB, reports, run


def job(name, *needs):
    need_kernels()
    return python_job("gpu/frameworks.py", name, needs=needs)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("library", ["gemm", "cudnn", "triton"])
def test_a_library_computes_in_spilled_memory(library, tier, tmp_path):
    command = job(f"torch_{library}", "torch", *["triton"] * (library == "triton"))
    device = assert_same_output(command, tmp_path, spill=tier, device_limit="2M")
    assert device["spill_tier"] == tier and device["bytes_spilled_peak"] > 16 * MiB


@pytest.mark.parametrize("package", ["torch", "cupy"])
def test_a_framework_empties_its_cache_and_then_spills(package, tmp_path):
    device = assert_same_output(job(f"{package}_job", package), tmp_path, device_limit="512M")
    assert device["refusals"] > 0 and 0 < device["bytes_spilled_peak"] < 800 * MiB


def test_pytorch_shares_tensors_with_another_process(tmp_path):
    assert assert_same_output(job("torch_sharing", "torch"), tmp_path)["requests"] > 0


def test_cupy_with_no_pool_is_told_the_setting_that_lets_it_spill(tmp_path):
    command = job("cupy_without_a_pool", "cupy")
    done = run(command, tmp_path, status=1, device_limit="64M", report="off", **OWN_PATH)
    assert "SPILLWAY_REFUSE_FIRST=off" in done.stderr
    device = assert_same_output(command, tmp_path, device_limit="64M", refuse_first="off")
    assert device["bytes_spilled_peak"] > 0


@pytest.mark.parametrize("tier", TIERS)
def test_pytorch_takes_a_spilled_array_from_cupy(tier, tmp_path):
    command = job("dlpack_from_cupy_to_torch", "cupy", "torch")
    device = assert_same_output(command, tmp_path, spill=tier, device_limit="16M")
    assert device["bytes_spilled_peak"] > 0


def test_jax_starts(tmp_path):
    command = job("jax_start", "jax")
    if not output_alone(command).startswith("gpu"):
        pytest.skip("this JAX has no CUDA plugin")
    done = run(command, tmp_path, **OWN_PATH)
    assert done.stdout == output_alone(command) and "spillway:" not in done.stderr
    assert any(
        device["requests"] for each in reports(tmp_path).values() for device in each["devices"]
    )
