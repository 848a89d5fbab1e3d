"""The second stage: PyTorch trains a transformer of twice what its device may hold."""

import json
import time

import pytest

from comparing import (
    OWN_PATH,
    assert_same_output,
    busiest_device,
    need_kernels,
    output_alone,
    python_job,
)
from harness import MiB, run, spillway, started
from sharers import PyTorchJob, figures_now, take_a_turn


def job(*arguments):
    return python_job("pytorch/jobs.py", *arguments, needs=["torch"])


JOBS = {
    "train": ("train", "backend:native"),
    "train_in_a_graph": ("train_in_a_graph", "backend:native"),
    "expandable": ("train", "expandable_segments:True"),
    "async": ("train", "backend:cudaMallocAsync"),
}


@pytest.mark.parametrize(("name", "allocator"), JOBS.values(), ids=JOBS)
def test_the_losses_are_those_of_a_roomy_device(name, allocator, tmp_path, record_property):
    alone = list(map(float, output_alone(job(name)).split()))
    done = run(
        job(name), tmp_path, device_limit="160M", PYTORCH_CUDA_ALLOC_CONF=allocator, **OWN_PATH
    )
    losses, device = list(map(float, done.stdout.split())), busiest_device(tmp_path)
    seen = {"alone": alone, "spilled": losses, "tier": device["spill_tier"]}
    record_property("seen", json.dumps(seen))
    # cuBLAS may pick its kernels by the addresses' alignment.
    assert len(losses) == 3 and losses == pytest.approx(alone, rel=1e-3)
    assert device["bytes_spilled_peak"] > 150 * MiB


def test_two_sharing_jobs_take_turns_within_their_limits(tmp_path, record_property):
    """The limits keep the sum within any card, so the driver never has to evict."""
    command, options = job("train_on_demand"), {"share": "on", "device_limit": "64M", **OWN_PATH}
    with started(command, tmp_path, **options) as one, started(command, tmp_path, **options) as two:
        jobs, seconds = [PyTorchJob(one), PyTorchJob(two)], []
        for each in jobs:
            each.step()
        for busy, idle in jobs, jobs[::-1], jobs:
            start = time.monotonic()
            spillway(tmp_path, "limit", str(idle.pid), "64M")
            spillway(tmp_path, "limit", str(busy.pid), "1G")
            take_a_turn(busy, tmp_path)
            seconds.append(time.monotonic() - start)
            assert figures_now(idle, tmp_path)["bytes_reserved"] <= 64 * MiB
        for each in jobs:
            each.end()
    steps = b"\n" * max(len(each.answers) for each in jobs)
    alone = run(command, tmp_path, stdin=steps, preload=False, **OWN_PATH).stdout.split()
    record_property("seen", json.dumps({"seconds of each switch": seconds}))
    for each in jobs:
        assert each.answers == pytest.approx(list(map(float, alone))[: len(each.answers)], rel=1e-3)


def test_a_private_pool_is_told_the_setting_that_lets_it_spill(tmp_path):
    command, options = job("use_a_private_pool", "300"), {"device_limit": "256M", **OWN_PATH}
    done = run(command, tmp_path, status=None, **options)
    assert "SPILLWAY_REFUSE_FIRST=off" in done.stderr or done.stdout == "1\n", done.stderr
    assert run(command, tmp_path, refuse_first="off", **options).stdout == "1\n"


def test_jax_takes_an_arena_of_three_times_its_limit(tmp_path):
    need_kernels()
    command = python_job("gpu/frameworks.py", "jax_job", needs=["jax"])
    if not output_alone(command).startswith("gpu"):
        pytest.skip("this JAX has no CUDA plugin")
    options = {"device_limit": "256M", "oversubscribe": "400%", "XLA_CLIENT_MEM_FRACTION": 0.75}
    assert assert_same_output(command, tmp_path, **options)["bytes_spilled_peak"] >= 500 * MiB
