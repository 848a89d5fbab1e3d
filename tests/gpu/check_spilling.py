"""The first stage: a real spill, past a device limit on every tier, past a large headroom and then
past a full card."""

import contextlib
import json
import sys
import time

import pytest

from comparing import (
    assert_same_output,
    busiest_device,
    output_alone,
    program,
    python_job,
)
from driver import device_report
from filling import content_of
from harness import TIERS, GiB, MiB, command_for, play, started, wait_until
from managed_blocks import is_simulated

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


def print_free_bytes(cuda):
    print(cuda.free_bytes())


def turn_from_one_part_to_the_other(cuda, excess):
    """Each turn makes Spillway move memory to the host, whose chunks the driver then keeps."""
    size, stream = 16 * MiB, cuda.new_stream()
    room = cuda.free_bytes()
    assert 256 * MiB < room < GiB, room
    blocks = [cuda.allocate(size) for _ in range((room + excess) // size)]
    for index, block in enumerate(blocks):
        cuda.write(block + size - MiB, content_of(index, MiB))

    newest = excess // size
    parts, start = [blocks[-newest:], blocks[:-newest]], time.monotonic()

    # A turn lasts two seconds, whatever moves in it. It can't wait for a number of bytes to come
    # back, because how much of its part lies on the host depends on how far the last turn got.
    def use_once():
        turn = int(time.monotonic() - start) // 2
        for block in parts[turn % 2]:
            cuda.call("cuMemsetD8Async", block, 0, size - MiB, stream)
        cuda.call("cuStreamSynchronize", stream)
        return device_report()["bytes_sent_back"] >= 3 * excess

    try:
        wait_until(use_once)
        # A swap sends granules to the host before it brings others back, and one may be under way.
        # Spillway's own stream and the driver's page tables take a little of the room.
        wait_until(lambda: device_report()["bytes_spilled"] <= excess + 32 * MiB)
    finally:
        report = device_report()
        print(json.dumps({name: report[f"bytes_{name}"] for name in ("spilled", "sent_back")}))
    for index, block in enumerate(blocks):
        assert cuda.read(block + size - MiB, MiB) == content_of(index, MiB)


def test_use_keeps_only_the_excess_on_the_host_under_a_large_headroom(tmp_path, record_property):
    """The headroom makes a roomy card count as full, and Spillway goes by the driver's own figure
    for free memory. If it took the chunks that the driver keeps for another process's, each move to
    the host would cause another."""
    if play(print_attribute, tmp_path, CLAIMED_BY["managed"], preload=False).stdout == "0\n":
        pytest.skip("the device doesn't claim managed memory")
    free, excess = int(play(print_free_bytes, tmp_path, preload=False).stdout), 128 * MiB
    options = {"placement": "use", "spill": "managed", "headroom": free - 512 * MiB}
    done = play(turn_from_one_part_to_the_other, tmp_path, excess, **options)
    record_property("bytes", done.stdout)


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


def spill_with_no_managed_memory(cuda, bytes_beyond):
    spill_and_read_back(cuda, bytes_beyond)
    if is_simulated(cuda):  # So a rehearsal finds it out before a GPU does.
        assert cuda.figure("cuMemAllocManaged") == cuda.figure("cuMemPrefetchAsync") == 0


def test_a_really_full_card_spills(tmp_path):
    with ballast(tmp_path) as options:
        alone = play(spill_and_read_back, tmp_path, 256 * MiB, preload=False, status=1)
        assert "cuMemAlloc_v2 gave 2" in alone.stderr
        play(spill_with_no_managed_memory, tmp_path, 256 * MiB, **options)
    assert busiest_device(tmp_path)["bytes_spilled_peak"] >= 192 * MiB


def test_pytorch_goes_on_past_a_really_full_card(tmp_path):
    command = python_job("gpu/frameworks.py", "torch_holding", needs=["torch"])
    output_alone(command)
    with ballast(tmp_path) as options:
        assert assert_same_output(command, tmp_path, **options)["bytes_spilled_peak"] > 512 * MiB
