"""The first stage: a real spill, past a device limit on every tier and then past a full card."""

import contextlib
import sys

import pytest

from comparing import (
    assert_same_output,
    busiest_device,
    need_kernels,
    output_alone,
    program,
    python_job,
)
from harness import TIERS, GiB, MiB, command_for, play, started
from test_spilling import content_of

# Spillway's choice of tier rests on these device attributes.
CLAIMED_BY = {"sam": 88, "managed": 89, "pinned": 41}


def spill_and_read_back(cuda, bytes_beyond):
    blocks = [
        cuda.allocate(64 * MiB) for _ in range((cuda.free_bytes() + bytes_beyond) // (64 * MiB))
    ]
    for index, block in enumerate(blocks):
        cuda.write(block + 63 * MiB, content_of(index, MiB))
    for index, block in enumerate(blocks):
        assert cuda.read(block + 63 * MiB, MiB) == content_of(index, MiB)
        cuda.free(block)


def print_attribute(cuda, number):
    print(cuda.make("cuDeviceGetAttribute", number, 0))


@pytest.mark.parametrize("tier", TIERS)
def test_each_tier_that_the_device_claims_works(tier, tmp_path):
    if play(print_attribute, tmp_path, CLAIMED_BY[tier], preload=False).stdout == "0\n":
        pytest.skip("the device doesn't claim this tier")
    play(spill_and_read_back, tmp_path, 256 * MiB, spill=tier, device_limit="128M")
    device = busiest_device(tmp_path)
    assert device["spill_tier"] == tier and device["bytes_spilled_peak"] == 256 * MiB


@pytest.mark.parametrize("tier", TIERS)
def test_kernels_run_on_spilled_memory(tier, tmp_path):
    device = assert_same_output(program("kernels"), tmp_path, spill=tier, device_limit="16M")
    assert device["spill_tier"] == tier and device["bytes_spilled_peak"] > 0


def hold_all_but(cuda, bytes_left):
    while (spare := cuda.free_bytes() - bytes_left) >= 2 * MiB:
        cuda.allocate(min(spare, GiB))
    print("full", flush=True)
    sys.stdin.read()


@contextlib.contextmanager
def ballast(folder):
    """Another process holds all of the card but 2 GiB. What runs beside it spills only to pinned
    memory, since asking for more managed memory than is free can hang a GPU."""
    with started(command_for(hold_all_but, 2 * GiB), folder, preload=False) as process:
        assert process.stdout.readline() == "full\n"
        yield {"spill": "pinned"}


def test_a_really_full_card_spills(tmp_path):
    with ballast(tmp_path) as options:
        alone = play(spill_and_read_back, tmp_path, 256 * MiB, preload=False, status=1)
        assert "cuMemAlloc_v2 gave 2" in alone.stderr
        play(spill_and_read_back, tmp_path, 256 * MiB, **options)
    assert busiest_device(tmp_path)["bytes_spilled_peak"] >= 192 * MiB


def test_pytorch_goes_on_past_a_really_full_card(tmp_path):
    need_kernels()  # Each process has a simulator of its own, which no ballast can fill.
    command = python_job("gpu/frameworks.py", "torch_holding", needs=["torch"])
    output_alone(command)
    with ballast(tmp_path) as options:
        assert assert_same_output(command, tmp_path, **options)["bytes_spilled_peak"] > 512 * MiB
