"""What happens when the device is full."""

import random
from ctypes import byref, c_uint64
from pathlib import Path

import pytest

from driver import OUT_OF_MEMORY, device_report
from filling import assert_intact, content_of, fill
from harness import (
    POOL_SETTINGS,
    TIERS,
    GiB,
    MiB,
    exit_report,
    play,
    reasons_in,
    reports,
    warnings_in,
)


def fill_and_check(cuda, total):
    sizes = random.Random(5)
    blocks = []
    while total > 0:
        size = sizes.choice([700, 300_000, 3 * MiB + 1, 8 * MiB, 37 * MiB])
        blocks.append(fill(cuda, cuda.allocate(size), size))
        total -= size
    cuda.make("cuModuleLoadData", b"image")
    for block in blocks:
        assert_intact(cuda, block)
        cuda.free(block.address)


@pytest.mark.parametrize("pool", POOL_SETTINGS)
@pytest.mark.parametrize("tier", TIERS)
def test_three_times_the_device_reads_back_and_a_module_still_loads(tier, pool, tmp_path):
    done = play(fill_and_check, tmp_path, 3 * 128 * MiB, mib=128, spill=tier, pool=pool)
    (line,) = warnings_in(done)
    kind = "system-allocated" if tier == "sam" else tier
    assert line.startswith("spillway: device 0 is full") and f"to host memory ({kind})" in line
    assert "slower; SPILLWAY_SPILL=off refuses instead" in done.stderr.splitlines()[1]
    (device,) = exit_report(tmp_path)["devices"]
    assert device["spill_tier"] == tier and device["bytes_spilled_peak"] >= 2 * 128 * MiB
    assert device["bytes_spilled"] == device["bytes_in_use"] == 0


def test_that_program_fails_alone(tmp_path):
    done = play(fill_and_check, tmp_path, 3 * 128 * MiB, mib=128, preload=False, status=1)
    assert f"cuMemAlloc_v2 gave {OUT_OF_MEMORY}" in done.stderr


def fill_with_small_blocks_then_load_a_module(cuda, result):
    for _ in range(70):
        cuda.allocate(MiB)
    assert cuda.result("cuModuleLoadData", byref(c_uint64()), b"image") == result


@pytest.mark.parametrize(("headroom", "result"), [("auto", 0), ("0", OUT_OF_MEMORY)])
@pytest.mark.parametrize("pool", POOL_SETTINGS)
def test_it_is_the_headroom_that_lets_a_module_load(pool, headroom, result, tmp_path):
    options = {"mib": 64, "pool": pool, "headroom": headroom}
    play(fill_with_small_blocks_then_load_a_module, tmp_path, result, **options)


def promised(cuda, device=0):
    """What is on the device or bound for it. SAM is placed by advice, and managed memory isn't."""
    return max(cuda.figure("advised", device), cuda.figure("migrated", device))


def promise_many_times(cuda, headroom, is_set):
    for _ in range(5):
        cuda.make("cuModuleLoadData", b"image")
    room = 246 * MiB - headroom
    first = cuda.allocate(300 * MiB)
    assert promised(cuda) == room - room % (2 * MiB)
    cuda.free(first)

    generator, live, most = random.Random(6), [], 0
    for _ in range(150):
        if len(live) > generator.randrange(3, 9):
            cuda.free(live.pop(generator.randrange(len(live))))
        size = generator.randrange(1, 120 * MiB)
        before = promised(cuda)
        live.append(cuda.allocate(size))
        if generator.random() < 0.3:
            cuda.call("cuMemsetD8_v2", live[-1], 1, min(size, 6 * MiB))
        after = promised(cuda)
        # An automatic headroom holds only while something is spilled.
        if after > before and (is_set or device_report()["bytes_spilled"] > 0):
            assert after <= 256 * MiB - cuda.figure("used") - headroom
        assert after <= 256 * MiB - cuda.figure("used")
        most = max(most, after)
    assert most > 50 * MiB


@pytest.mark.parametrize(("setting", "headroom"), [("auto", 256 * MiB // 20), ("32M", 32 * MiB)])
@pytest.mark.parametrize("tier", ["sam", "managed"])
def test_what_is_promised_never_exceeds_free_memory_less_the_headroom(
    tier, setting, headroom, tmp_path
):
    play(
        promise_many_times,
        tmp_path,
        headroom,
        setting != "auto",
        mib=256,
        spill=tier,
        headroom=setting,
    )


def allocate_what_is_reported(cuda, piece, expected):
    for pointer in [cuda.allocate(size) for size in (MiB, MiB, 14 * MiB, 12 * MiB, 220 * MiB)]:
        cuda.free(pointer)
    left = cuda.free_bytes()
    assert left == expected
    while left > 0:
        cuda.allocate(min(piece, left))
        left -= min(piece, left)
    assert cuda.free_bytes() == 0


@pytest.mark.parametrize("piece", [MiB // 4, 2 * MiB, 8 * MiB, 10 * MiB, 200 * MiB, GiB])
@pytest.mark.parametrize(("limit", "expected"), [("none", 1024 * MiB), ("50%", 512 * MiB)])
@pytest.mark.parametrize("pool", POOL_SETTINGS)
def test_what_fits_in_the_reported_free_memory_never_spills(pool, piece, limit, expected, tmp_path):
    done = play(allocate_what_is_reported, tmp_path, piece, expected, pool=pool, device_limit=limit)
    assert done.stderr == ""
    assert exit_report(tmp_path)["devices"][0]["pools"]["spill"]["pages_peak"] == 0


def limit_each_device(cuda):
    for device in 0, 1:
        cuda.use_device(device)
        total = c_uint64()
        cuda.call("cuMemGetInfo_v2", None, byref(total))
        assert total.value == cuda.make("cuDeviceTotalMem_v2", device) == 50 * MiB
        for _ in range(4):
            cuda.allocate(20 * MiB)
        assert (cuda.figure("used", device), promised(cuda, device)) == (40 * MiB, 10 * MiB)


def test_the_device_limit_applies_to_each_device(tmp_path):
    play(limit_each_device, tmp_path, devices=2, device_limit="50M")


def allocate_until_refused(cuda, expected):
    blocks = []
    for index in range(expected):
        blocks.append(cuda.allocate(8 * MiB))
        cuda.write(blocks[-1], content_of(index, 8 * MiB))
    assert cuda.try_allocate(8 * MiB) == OUT_OF_MEMORY
    *_, report = reports(Path.cwd()).values()  # It is on disk before the refusal returns.
    assert report["reason"] == "oom" and report["devices"][0]["bytes_in_use"] == expected * 8 * MiB
    assert report["events"][-1]["kind"] == "oom" and report["events"][-1]["bytes"] == 8 * MiB
    assert [cuda.try_allocate(8 * MiB) for _ in range(20)] == [OUT_OF_MEMORY] * 20
    for index, pointer in enumerate(blocks):
        assert cuda.read(pointer, 8 * MiB) == content_of(index, 8 * MiB)
    cuda.free(blocks[0])
    cuda.allocate(8 * MiB)


@pytest.mark.parametrize(
    ("options", "blocks", "cause"),
    [
        ({"spill": "off"}, 8, "SPILLWAY_SPILL is off"),
        ({"spill": "off", "device_limit": "32M"}, 4, "SPILLWAY_DEVICE_LIMIT 32.0 MiB"),
        ({"spill": "off", "headroom": "16M"}, 6, "SPILLWAY_HEADROOM 16.0 MiB"),
        ({"spill_limit": "32M"}, 12, "SPILLWAY_SPILL_LIMIT, which is 32.0 MiB"),
        ({"spill_limit": "32M", "spill": "pinned"}, 12, "SPILLWAY_SPILL_LIMIT"),
        ({"LOCAL_WORLD_SIZE": 10**12}, 8, "SPILLWAY_SPILL_LIMIT"),
        ({"SLURM_STEP_TASKS_PER_NODE": f"1(x2),{10**12}", "SLURM_NODEID": 2}, 8, "SPILL_LIMIT"),
        ({"features": "sam,managed,integrated"}, 8, "integrated GPU"),
        ({"features": "managed", "spill": "sam"}, 8, "can't address pageable memory"),
        ({"features": "sam,sam-refuses-cuMemsetD16Async", "spill": "sam"}, 8, "cuMemsetD16Async"),
    ],
)
def test_a_refusal_is_explained_and_loses_nothing(options, blocks, cause, tmp_path):
    done = play(allocate_until_refused, tmp_path, blocks, mib=64, **options)
    refusals = [line for line in done.stderr.splitlines() if "is out of memory" in line]
    assert len(refusals) == 3 and cause in refusals[0]
    assert Path(refusals[0].rpartition("; see ")[2]).is_file()
    assert reasons_in(tmp_path) == ["exit", *["oom"] * 3, *["spill"] * (blocks > 8)]
    assert exit_report(tmp_path)["devices"][0]["refusals"] == 21


def spill_once(cuda):
    pointer = cuda.allocate(80 * MiB)
    cuda.write(pointer + 70 * MiB, b"kept")
    assert cuda.read(pointer + 70 * MiB, 4) == b"kept"
    cuda.free(pointer)
    assert cuda.figure("allocations") == promised(cuda) == 0


@pytest.mark.parametrize(
    ("features", "setting", "tier"),
    [
        ("sam,managed", "auto", "managed"),
        ("sam", "auto", "sam"),
        ("managed", "auto", "managed"),
        ("", "auto", "pinned"),
        ("sam,managed,coherent,numa", "auto", "sam"),
        ("sam,managed,coherent", "auto", "managed"),
        ("sam,managed,coherent", "sam", "sam"),
        ("sam,managed,coherent,numa,sam-refuses-cuMemcpyDtoHAsync_v2", "auto", "managed"),
        ("sam,sam-refuses-cuMemAdvise", "auto", "pinned"),
        ("sam,managed,coherent,numa,sam-drops-cuMemsetD2D32Async", "auto", "managed"),
        ("sam,managed,coherent,numa,sam-drops-cuMemcpy2D_v2", "auto", "managed"),
        ("sam,managed,coherent,numa,sam-drops-cuMemcpyDtoDAsync_v2", "auto", "managed"),
    ],
)
def test_the_first_tier_that_works_is_taken(features, setting, tier, tmp_path):
    play(spill_once, tmp_path, mib=64, features=features, spill=setting)
    assert exit_report(tmp_path)["devices"][0]["spill_tier"] == tier


def spill_after_a_shortage(cuda, skipped):
    cuda.fail("cuMemAllocManaged", OUT_OF_MEMORY, skipped, times=2)
    assert cuda.try_allocate(80 * MiB) == OUT_OF_MEMORY
    spill_once(cuda)


@pytest.mark.parametrize("skipped", [0, 1], ids=["in the probe", "after it"])
def test_a_passing_shortage_costs_neither_the_tier_nor_its_budget(skipped, tmp_path):
    play(spill_after_a_shortage, tmp_path, skipped, mib=64, spill="managed", spill_limit="20M")
