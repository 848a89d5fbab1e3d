"""SPILLWAY_FREE=deferred. An extra wait would hang each of these, and a missing one corrupt it."""

import threading

import pytest

from driver import device_report
from harness import PROGRAMS, SETUPS, SIZES, MiB, play

pytestmark = pytest.mark.any_driver


def free_behind_blocked_work(cuda, context=None):
    for size in SIZES:
        pointer = cuda.allocate(size)
        cuda.call("cuCtxPushCurrent_v2", context or cuda.primary)
        stream = cuda.new_stream()
        flag = cuda.block_stream(stream)
        cuda.call("cuMemsetD8Async", pointer, 0xEE, size, stream)
        cuda.make("cuCtxPopCurrent_v2")

        cuda.free(pointer)
        assert device_report()["bytes_in_use"] == 0
        assert cuda.result("cuMemFree_v2", pointer) != 0
        others = [cuda.allocate(size) for _ in range(3)]
        assert all(abs(other - pointer) >= size for other in others)
        flag.value = 1
        cuda.call("cuStreamSynchronize", stream)
        for other in others:
            cuda.free(other)


@pytest.mark.parametrize("setup", ["adaptive", "exclusive", "off", "initial"])
def test_a_free_returns_at_once_and_its_block_stays_bound(setup, tmp_path):
    done = play(free_behind_blocked_work, tmp_path, free="deferred", timeout=30, **SETUPS[setup])
    assert done.stderr == ""


def new_peer(cuda, owner):
    cuda.need_peers()
    peer = cuda.make("cuCtxCreate_v2", 0, 1)
    cuda.call("cuCtxEnablePeerAccess", owner, 0)
    cuda.call("cuCtxSetCurrent", owner)
    return peer


def free_behind_a_peers_work(cuda):
    free_behind_blocked_work(cuda, new_peer(cuda, cuda.primary))


def test_a_peers_work_binds_it_too(tmp_path):
    play(free_behind_a_peers_work, tmp_path, free="deferred", devices=2, timeout=30)


def end_the_context_under_a_peers_work(cuda, how):
    owner = cuda.make("cuCtxCreate_v2", 0, 0) if how == "cuCtxDestroy_v2" else cuda.primary
    peer = new_peer(cuda, owner)
    pointer = cuda.allocate(3 * MiB)
    cuda.call("cuCtxSetCurrent", peer)
    stream = cuda.new_stream()
    flag = cuda.block_stream(stream)
    cuda.call("cuMemsetD8Async", pointer, 0xEE, 3 * MiB, stream)
    cuda.free(pointer)
    threading.Timer(0.2, setattr, (flag, "value", 1)).start()
    cuda.call(how, owner if how.startswith("cuCtx") else 0)
    assert flag.value == 1
    cuda.call("cuStreamSynchronize", stream)


@pytest.mark.parametrize(
    "how", ["cuCtxDestroy_v2", "cuDevicePrimaryCtxReset_v2", "cuDevicePrimaryCtxRelease_v2"]
)
def test_the_end_of_a_context_makes_the_waits_that_its_frees_skipped(how, tmp_path):
    play(end_the_context_under_a_peers_work, tmp_path, how, free="deferred", devices=2, timeout=30)


def churn(cuda):
    stream = cuda.new_stream()
    for _ in range(200):
        pointer = cuda.allocate(20 * MiB)
        cuda.call("cuMemsetD8Async", pointer, 1, 8, stream)
        cuda.free(pointer)
        cuda.call("cuStreamSynchronize", stream)
    assert device_report()["driver_allocs"] == 1 and cuda.figure("cuCtxSynchronize_v2") == 0

    flag = cuda.block_stream(stream)
    for pointer in [cuda.allocate(100) for _ in range(1000)]:
        cuda.free(pointer)
    flag.value = 1
    cuda.call("cuStreamSynchronize", stream)
    cuda.allocate(100)
    assert cuda.figure("events") == 256


def test_blocks_are_reused_once_their_work_ends_and_events_do_not_pile_up(tmp_path):
    play(churn, tmp_path, free="deferred")


def outrun_the_device(cuda):
    stream = cuda.new_stream()
    flag = cuda.block_stream(stream)
    threading.Timer(0.2, setattr, (flag, "value", 1)).start()
    for _ in range(10):
        cuda.free(cuda.allocate(20 * MiB))
    assert flag.value == 1 and device_report()["bytes_spilled_peak"] == 0


def test_a_short_device_waits_for_deferred_frees_and_does_not_spill(tmp_path):
    play(outrun_the_device, tmp_path, free="deferred", device_limit="64M")


def wait_in_free(cuda):
    for _ in range(2):
        pointer, flag = cuda.allocate(1000), cuda.block_stream(cuda.new_stream())
        threading.Timer(0.1, setattr, (flag, "value", 1)).start()
        cuda.free(pointer)
        assert flag.value == 1


def test_without_context_events_it_says_so_once_and_waits(tmp_path):
    done = play(wait_in_free, tmp_path, free="deferred", LD_LIBRARY_PATH=PROGRAMS / "sim-cuda11")
    (line,) = done.stderr.splitlines()
    assert "SPILLWAY_FREE=deferred needs context events" in line and "free waits" in line


def refuse_context_events(cuda):
    cuda.fail("cuCtxRecordEvent", 801, times=100)
    wait_in_free(cuda)


def test_so_it_does_where_the_driver_refuses_them(tmp_path):
    (line,) = play(refuse_context_events, tmp_path, free="deferred").stderr.splitlines()
    assert "CUDA_ERROR_NOT_SUPPORTED" in line and "free waits" in line
