"""The second stage: PyTorch trains a transformer of twice what its device may hold."""

import json

import pytest

from comparing import OWN_PATH, busiest_device, output_alone, python_job
from harness import MiB, run


def job(*arguments):
    return python_job("pytorch/jobs.py", *arguments, needs=["torch"])


@pytest.mark.parametrize("name", ["train", "train_in_a_graph"])
def test_the_losses_are_those_of_a_roomy_device(name, tmp_path, record_property):
    alone = list(map(float, output_alone(job(name)).split()))
    done = run(job(name), tmp_path, device_limit="160M", **OWN_PATH)
    losses, device = list(map(float, done.stdout.split())), busiest_device(tmp_path)
    seen = {"alone": alone, "spilled": losses, "tier": device["spill_tier"]}
    record_property("seen", json.dumps(seen))
    # cuBLAS may pick its kernels by the addresses' alignment.
    assert len(losses) == 3 and losses == pytest.approx(alone, rel=1e-3)
    assert device["bytes_spilled_peak"] > 150 * MiB


def test_a_private_pool_is_told_the_setting_that_lets_it_spill(tmp_path):
    command, options = job("use_a_private_pool", "300"), {"device_limit": "256M", **OWN_PATH}
    done = run(command, tmp_path, status=None, **options)
    assert "SPILLWAY_REFUSE_FIRST=off" in done.stderr or done.stdout == "1\n", done.stderr
    assert run(command, tmp_path, refuse_first="off", **options).stdout == "1\n"
