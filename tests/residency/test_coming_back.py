"""Spilled memory comes back to the device when there is room."""

from ctypes import byref

import pytest

from controls import CONTROLLED, pass_time
from driver import OUT_OF_MEMORY, ArrayShape, device_report
from filling import assert_intact, fill
from harness import POOL_SETTINGS, MiB, exit_report, play, spillway, wait_until

SIZES = [700, 300_000, 3 * MiB + 1, 37 * MiB]


def nothing_is_spilled():
    return device_report()["bytes_spilled"] == 0


def spill_some(cuda):
    """Returns the blocks that fill the device, and a check of the spilled ones."""
    on_the_device = [cuda.allocate(32 * MiB) for _ in range(4)]
    spilled = [fill(cuda, cuda.allocate(size), size) for size in SIZES]
    assert device_report()["bytes_spilled"] == 44 * MiB
    return on_the_device, lambda: assert_intact(cuda, *spilled)


def free_the_device_blocks(cuda):
    on_the_device, check = spill_some(cuda)
    for block in on_the_device:
        cuda.free(block)
        check()
    wait_until(nothing_is_spilled)  # A deferred free leaves it to a sweep.
    check()


@pytest.mark.any_driver
@pytest.mark.parametrize(
    "options", [*({"pool": pool} for pool in POOL_SETTINGS), {"free": "deferred"}]
)
@pytest.mark.parametrize("tier", ["sam", "managed"])
def test_a_program_ends_with_nothing_spilled_and_every_byte_intact(tier, options, tmp_path):
    play(
        free_the_device_blocks,
        tmp_path,
        spill=tier,
        device_limit="128M",
        report="r.json",
        **options,
    )
    (device,) = exit_report(tmp_path)["devices"]
    assert device["bytes_spilled"] == 0 and device["bytes_in_use"] == sum(SIZES)
    assert device["bytes_spilled_peak"] == device["bytes_brought_back"] == 44 * MiB


def watch_the_driver(cuda):
    on_the_device, check = spill_some(cuda)
    flag = cuda.block_stream(stream := cuda.new_stream())
    cuda.call("cuMemFreeAsync", on_the_device[1], stream)
    pass_time(3)  # A sweep moves nothing into memory that work may still use.
    assert cuda.figure("migrated") == 0
    flag.value = 1
    cuda.call("cuMemFreeAsync", on_the_device[2], stream)
    cuda.free(on_the_device[0])
    cuda.call("cuCtxSynchronize")
    assert cuda.figure("migrated") == 44 * MiB

    for _ in range(3):
        cuda.allocate(32 * MiB)
    assert cuda.figure("migrated") == 0
    assert device_report()["pools"]["spill"]["usage"]["number_allocs"] == len(SIZES)
    check()


@pytest.mark.parametrize("tier", ["sam", "managed"])
def test_it_is_prefetched_and_makes_way_again(tier, tmp_path):
    play(
        watch_the_driver,
        tmp_path,
        placement="order",  # Otherwise the new block would count as migrated too.
        spill=tier,
        mib=132,
        headroom="4M",
        report="r.json",
        **CONTROLLED,
    )
    shown = " ".join(spillway(tmp_path, "show", "r.json").stdout.split())
    assert (
        "44.0 MiB of spilled memory came back to device 0, and 44.0 MiB moved to the host" in shown
    )


def keep_the_headroom(cuda):
    on_the_device, _ = spill_some(cuda)
    cuda.free(on_the_device[0])
    cuda.call("cuCtxSynchronize")
    assert cuda.figure("migrated") == 32 * MiB and cuda.figure("used") == 96 * MiB
    # What can't spill gets the room too.
    shape = byref(ArrayShape(30 * MiB // 4, 0, 0, 0x20, 1, 0))
    cuda.make("cuArray3DCreate_v2", shape)
    assert cuda.result("cuArray3DCreate_v2", bytes(8), shape) == OUT_OF_MEMORY


def test_it_stays_within_the_headroom(tmp_path):
    play(keep_the_headroom, tmp_path, mib=132, headroom="4M", **CONTROLLED)


def wait_for_a_sweep(cuda):
    outside = cuda.make("cuMemAllocAsync", 100 * MiB, None)
    cuda.allocate(100 * MiB)
    cuda.free(outside)
    flag = cuda.block_stream(cuda.new_stream())  # Coming back needs no idle device.
    wait_until(nothing_is_spilled)
    flag.value = 1


def test_room_that_no_free_of_ours_has_made_is_found_too(tmp_path):
    play(wait_for_a_sweep, tmp_path, mib=128)


def spill_twice_within_the_limit(cuda):
    on_the_device, _ = spill_some(cuda)
    assert cuda.try_allocate(10 * MiB) == OUT_OF_MEMORY
    for block in on_the_device:
        cuda.free(block)
    cuda.allocate(130 * MiB)
    assert device_report()["bytes_spilled"] == 46 * MiB


def test_sam_that_has_come_back_no_longer_counts_against_the_spill_limit(tmp_path):
    """Managed memory still does: see test_host_memory.py."""
    options = {"spill": "sam", "device_limit": "128M", "spill_limit": "50M"}
    play(spill_twice_within_the_limit, tmp_path, **options, **CONTROLLED)


def stay_on_the_host(cuda):
    on_the_device, check = spill_some(cuda)
    for block in on_the_device:
        cuda.free(block)
    check()
    assert device_report()["bytes_spilled"] == 44 * MiB


def test_pinned_memory_cannot_move(tmp_path):
    play(stay_on_the_host, tmp_path, spill="pinned", device_limit="128M")
