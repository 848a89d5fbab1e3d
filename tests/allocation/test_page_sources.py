"""What is particular to SPILLWAY_POOL=async and mapped. Other files run them as any other pool."""

import ctypes
from ctypes import byref, c_uint64

import pytest

import spillway
from driver import INVALID_VALUE, NOT_SUPPORTED, IpcHandle, device_report
from figures import live
from harness import PAGE_SOURCES, PROGRAMS, MiB, exit_report, play, warnings_in

THRESHOLD, RESERVED = 4, 5
SYNC_MEMOPS_FLAG = 0x80


def pool_attribute(cuda, attribute):
    value = c_uint64()
    cuda.call("cuMemPoolGetAttribute", spillway.pool_handle(), attribute, byref(value))
    return value.value


def allocate_and_free(cuda, threshold, kept):
    block = cuda.allocate(100 * MiB)
    assert cuda.attribute(block, "pool") == spillway.pool_handle()
    assert spillway.pool_handle() != cuda.make("cuDeviceGetDefaultMemPool", 0)
    assert pool_attribute(cuda, THRESHOLD) == threshold
    cuda.free(block)
    device = device_report()
    assert device["bytes_reserved"] == device["bytes_idle"] == pool_attribute(cuda, RESERVED)
    assert kept <= device["bytes_reserved"] <= kept + 32 * MiB
    assert spillway.trim() == device["bytes_reserved"] and pool_attribute(cuda, RESERVED) == 0


@pytest.mark.any_driver
@pytest.mark.parametrize(
    ("options", "threshold", "kept"),
    [
        ({}, 2**64 - 1, 100 * MiB),
        ({"initial_pool_size": "512M"}, 2**64 - 1, 512 * MiB),
        ({"release_threshold": "64M"}, 64 * MiB, 64 * MiB),
        ({"release_threshold": "0"}, 0, 0),
    ],
)
def test_the_async_pool_is_private_primed_and_has_the_threshold(options, threshold, kept, tmp_path):
    assert play(allocate_and_free, tmp_path, threshold, kept, pool="async", **options).stderr == ""


def look_at_the_pool(cuda, handle_types, decompresses):
    block = cuda.allocate(1000)
    assert cuda.attributes(block, "handle_types", "decompresses") == [handle_types, decompresses]


@pytest.mark.parametrize(
    ("handle", "features", "handle_types", "cause"),
    [
        ("none", "decompress", 0, None),
        ("posix_fd", "sam", 1, None),
        ("fabric", "fabric,imex", 8, None),
        ("posix_fd", "no-export", 0, "doesn't support that handle type"),
        ("fabric", "decompress", 0, "doesn't support that handle type"),
        ("fabric", "fabric", 0, "CUDA_ERROR_NOT_PERMITTED; fabric handles need an IMEX channel"),
    ],
)
def test_the_pool_has_what_the_device_has(handle, features, handle_types, cause, tmp_path):
    options = {"pool": "async", "export_handle": handle, "features": features}
    said = play(
        look_at_the_pool, tmp_path, handle_types, features == "decompress", **options
    ).stderr
    assert said == "" if cause is None else cause in said and f"EXPORT_HANDLE={handle}" in said
    assert live(exit_report(tmp_path)["devices"][0]) == {"async": 1000}


def allocate_twice(cuda):
    for _ in range(2):
        cuda.allocate(1000)
    assert spillway.pool_handle() is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pool": "async", "features": "no-pools"}, "=async (the device doesn't support stream"),
        (
            {"pool": "mapped", "features": "no-mappings"},
            "=mapped (the device doesn't support virtual",
        ),
        ({"pool": "mapped", "features": "coarse-mappings"}, "in units of 16.0 MiB"),
        ({"export_handle": "posix_fd"}, "SPILLWAY_EXPORT_HANDLE is ignored"),
    ],
)
def test_what_cannot_be_had_gets_a_line_and_the_default(options, words, tmp_path):
    (line,) = play(allocate_twice, tmp_path, **options).stderr.splitlines()
    assert words in line and live(exit_report(tmp_path)["devices"][0]) == {"small": 2000}


def allocate_through_the_handle(cuda):
    cuda.free(cuda.allocate(100 * MiB))
    own = cuda.make("cuMemAllocFromPoolAsync", 60 * MiB, spillway.pool_handle(), None)
    cuda.call("cuCtxSynchronize")
    free = cuda.free_bytes()
    device = device_report()
    assert (device["bytes_native"], device["bytes_idle"]) == (60 * MiB, 40 * MiB)
    assert free == (1024 - 60) * MiB
    cuda.free(own)

    first = spillway.pool_handle()
    cuda.use_device(1)
    assert spillway.pool_handle() not in (first, None)
    cuda.call("cuCtxSetCurrent", None)
    assert spillway.pool_handle() is None


def test_what_the_program_takes_from_the_pool_itself_is_counted_once(tmp_path):
    play(allocate_through_the_handle, tmp_path, pool="async", devices=2)


def fill_to_the_limit(cuda):
    for size in [1000, 7 * MiB] * 12:
        cuda.allocate(size)
        assert cuda.figure("used") <= 50 * MiB
    assert device_report()["bytes_reserved_peak"] <= 50 * MiB < device_report()["bytes_in_use"]
    assert cuda.figure("used") >= 44 * MiB


def test_a_pool_that_grows_in_large_steps_keeps_to_the_limit(tmp_path):
    play(fill_to_the_limit, tmp_path, pool="async", device_limit="50M", features="coarse-pools,sam")


def reuse_what_cannot_be_trimmed(cuda):
    cuda.free(cuda.allocate(900 * MiB))
    assert spillway.trim() == 0
    assert cuda.free_bytes() >= 1000 * MiB
    cuda.allocate(1000 * MiB)
    assert live(device_report()) == {"async": 1000 * MiB}


def test_an_exportable_pool_serves_from_what_it_cannot_give_back(tmp_path):
    play(reuse_what_cannot_be_trimmed, tmp_path, pool="async", export_handle="posix_fd")


def fail_to_export(cuda):
    for size in 1000, 30 * MiB:
        block = cuda.allocate(size)
        assert cuda.result("cuIpcGetMemHandle", byref(IpcHandle()), block) == NOT_SUPPORTED
        assert not cuda.attribute(block, "exportable")
        assert cuda.result("cuMemRetainAllocationHandle", byref(c_uint64()), block) != 0


@pytest.mark.any_driver
@pytest.mark.parametrize("pool", PAGE_SOURCES)
def test_legacy_ipc_is_refused_with_the_setting_to_change(pool, tmp_path):
    (line,) = play(fail_to_export, tmp_path, pool=pool).stderr.splitlines()
    assert f"SPILLWAY_POOL={pool}; set SPILLWAY_POOL=adaptive" in line


def ask_for_synchronous_copies(cuda, result):
    block, flag = cuda.allocate(1000), byref(ctypes.c_uint(1))
    assert cuda.result("cuPointerSetAttribute", flag, 6, block) == result
    assert cuda.attribute(block, "sync_memops") == (result == 0)
    assert bool(cuda.make("cuCtxGetFlags") & SYNC_MEMOPS_FLAG) == (result == 0)


@pytest.mark.parametrize("pool", PAGE_SOURCES)
def test_sync_memops_goes_to_the_context_or_fails_with_a_line(pool, tmp_path):
    assert play(ask_for_synchronous_copies, tmp_path, 0, pool=pool).stderr == ""
    old = {"pool": pool, "LD_LIBRARY_PATH": PROGRAMS / "sim-cuda11"}
    (line,) = play(ask_for_synchronous_copies, tmp_path, NOT_SUPPORTED, **old).stderr.splitlines()
    assert "SPILLWAY_POOL=adaptive" in line


def reach_from_a_peer(cuda, failing_call=None):
    cuda.need_peers()
    blocks = [(cuda.allocate(size), size) for size in (1000, 9 * MiB)]
    peer = cuda.use_device(1)
    if failing_call:
        assert cuda.result("cuMemsetD8_v2", blocks[0][0], 1, 1) == INVALID_VALUE
        cuda.fail(failing_call, NOT_SUPPORTED, times=2)
        assert cuda.result("cuCtxEnablePeerAccess", cuda.primary, 0) == NOT_SUPPORTED
    cuda.call("cuCtxEnablePeerAccess", cuda.primary, 0)
    cuda.call("cuCtxSetCurrent", cuda.primary)
    blocks.append((cuda.allocate(90 * MiB), 90 * MiB))
    for block, size in blocks:
        cuda.call("cuCtxSetCurrent", peer)
        cuda.call("cuMemsetD8_v2", block, 7, size)
        cuda.call("cuCtxSynchronize")
        cuda.call("cuCtxSetCurrent", cuda.primary)
        assert cuda.read(block, size) == b"\7" * size


@pytest.mark.any_driver
@pytest.mark.parametrize("pool", PAGE_SOURCES)
def test_peer_access_covers_earlier_and_later_blocks(pool, tmp_path):
    assert play(reach_from_a_peer, tmp_path, pool=pool, devices=2).stderr == ""


@pytest.mark.parametrize(
    ("pool", "call"), [("async", "cuMemPoolSetAccess"), ("mapped", "cuMemSetAccess")]
)
def test_peer_access_that_cannot_be_granted_is_not_enabled(pool, call, tmp_path):
    (line,) = play(reach_from_a_peer, tmp_path, call, pool=pool, devices=2).stderr.splitlines()
    assert "SPILLWAY_POOL=adaptive, whose memory needs no separate grant" in line


def leave_gaps_and_fill_them(cuda):
    blocks = [cuda.allocate(4 * MiB) for _ in range(240)]
    for number, block in enumerate(blocks):
        cuda.write(block, bytes([number]) * 4 * MiB)
    for block in blocks[1::2]:
        cuda.free(block)
    large = cuda.allocate(400 * MiB)
    cuda.call("cuMemsetD8_v2", large, 0xFF, 400 * MiB)
    for number, block in list(enumerate(blocks))[::2]:
        assert cuda.read(block, 4 * MiB) == bytes([number]) * 4 * MiB


@pytest.mark.any_driver
@pytest.mark.parametrize(("pool", "spills"), [("mapped", False), ("adaptive", True)])
def test_gaps_go_back_and_no_pointer_moves(pool, spills, tmp_path):
    done = play(leave_gaps_and_fill_them, tmp_path, pool=pool, device_limit="1000M")
    assert bool(warnings_in(done)) == spills


def end_contexts(cuda):
    for _ in range(20):
        context = cuda.make("cuCtxCreate_v2", 0, 0)
        cuda.allocate(1000)
        cuda.free(cuda.allocate(50 * MiB))
        cuda.allocate(30 * MiB)
        cuda.call("cuCtxDestroy_v2", context)
        assert cuda.figure("used") == cuda.figure("allocations") == 0
        assert cuda.figure("cuMemAddressReserve") == cuda.figure("cuMemAddressFree")
        assert device_report()["bytes_reserved"] == 0


@pytest.mark.parametrize("pool", PAGE_SOURCES)
def test_memory_that_would_outlive_its_context_goes_with_it(pool, tmp_path):
    play(end_contexts, tmp_path, pool=pool)
