"""Pooled memory follows the driver's rules. Most programs here must pass without Spillway too."""

import ctypes
import random
import threading
from ctypes import byref, c_uint64

import pytest

from driver import (
    INVALID_CONTEXT,
    INVALID_VALUE,
    OUT_OF_MEMORY,
    device_report,
)
from harness import PROGRAMS, SETUPS, SIZES, MiB, exit_report, play, run


def assert_freed_block_stays_clear(cuda, size, queue_work, free):
    """Whatever takes the block's place must not be overwritten by work queued before the free."""
    neighbour, pointer = cuda.allocate(size), cuda.allocate(size)
    stream = queue_work(pointer, size)
    free(pointer)
    successor = cuda.allocate(size)
    cuda.write(successor, b"\1" * size)
    cuda.call("cuStreamSynchronize", stream)
    assert cuda.read(successor, size) == b"\1" * size
    cuda.free(successor)
    cuda.free(neighbour)


def overwrite_from(cuda, context):
    def queue_work(pointer, size):
        cuda.call("cuCtxPushCurrent_v2", context)
        stream = cuda.new_stream()
        cuda.call("cuMemsetD8Async", pointer, 0xEE, size, stream)
        cuda.make("cuCtxPopCurrent_v2")
        return stream

    return queue_work


def a_free_waits_for_the_owning_context_whichever_is_current(cuda):
    cuda.make("cuCtxCreate_v2", 0, cuda.make("cuDeviceGetCount") - 1)
    other = cuda.make("cuCtxPopCurrent_v2")
    for current in cuda.primary, other, 0:

        def free(pointer, current=current):
            cuda.call("cuCtxSetCurrent", current)
            cuda.free(pointer)
            assert cuda.make("cuCtxGetCurrent") == current
            cuda.call("cuCtxSetCurrent", cuda.primary)

        cuda.call("cuCtxSetCurrent", cuda.primary)
        for size in SIZES:
            assert_freed_block_stays_clear(cuda, size, overwrite_from(cuda, cuda.primary), free)


def a_free_waits_for_peers_until_they_end(cuda):
    cuda.need_peers()
    peer = cuda.make("cuCtxCreate_v2", 0, 1)
    cuda.call("cuCtxEnablePeerAccess", cuda.primary, 0)
    cuda.call("cuCtxSetCurrent", cuda.primary)
    for size in SIZES:
        assert_freed_block_stays_clear(cuda, size, overwrite_from(cuda, peer), cuda.free)
    cuda.call("cuCtxDestroy_v2", peer)
    cuda.free(cuda.allocate(1000))


def another_thread_never_gets_a_block_whose_free_still_waits(cuda):
    stream = cuda.new_stream()
    for size in SIZES:
        pointer, flag = cuda.allocate(size), cuda.block_stream(stream)
        cuda.call("cuMemsetD8Async", pointer, 0xEE, size, stream)
        freeing = threading.Thread(target=cuda.free, args=[pointer])
        freeing.start()
        freeing.join(0.05)
        threading.Timer(0.05, setattr, [flag, "value", 1]).start()
        successor = cuda.allocate(size)
        cuda.write(successor, b"\1" * size)
        freeing.join()
        cuda.call("cuStreamSynchronize", stream)
        assert cuda.read(successor, size) == b"\1" * size


def a_free_does_not_wait_for_a_former_peer(cuda):
    cuda.need_peers()
    cuda.use_device(1)
    cuda.call("cuCtxEnablePeerAccess", cuda.primary, 0)
    cuda.call("cuCtxDisablePeerAccess", cuda.primary)
    cuda.block_stream(cuda.new_stream())
    cuda.use_device(0)
    cuda.free(cuda.allocate(1000))


def wrong_calls_get_the_drivers_answers(cuda):
    assert cuda.try_allocate(0) == INVALID_VALUE
    assert cuda.result("cuMemAlloc_v2", None, 100) == INVALID_VALUE
    assert cuda.try_allocate(2**64 - 1) == cuda.try_allocate(2**47) == OUT_OF_MEMORY
    for size in SIZES:
        first, second = cuda.allocate(size), cuda.allocate(size)
        cuda.write(second, b"kept")
        assert cuda.result("cuMemFree_v2", second + 512) == INVALID_VALUE
        cuda.free(first)
        assert cuda.result("cuMemFree_v2", first) == INVALID_VALUE
        assert cuda.read(second, 4) == b"kept"
    cuda.free(0)
    assert cuda.result("cuMemFree_v2", 4096) == INVALID_VALUE
    before = cuda.figure("allocations")
    cuda.free(cuda.make("cuMemAllocManaged", 100, 1))
    assert cuda.figure("allocations") == before
    cuda.call("cuCtxSetCurrent", 0)
    assert cuda.try_allocate(100) == INVALID_CONTEXT


def pitched_allocations_get_the_drivers_pitch(cuda):
    pitch = c_uint64()
    pointer = cuda.make("cuMemAllocPitch_v2", byref(pitch), 1000, 30, 4)
    neighbour = cuda.allocate(100)
    assert pitch.value == 1024
    cuda.write(neighbour, b"kept")
    cuda.call("cuMemsetD2D8_v2", pointer, 1024, 9, 1024, 30)
    assert (cuda.read(pointer, 30 * 1024), cuda.read(neighbour, 4)) == (b"\x09" * 30720, b"kept")
    for width, height, element, result in [
        (0, 1, 4, 1),
        (1, 0, 4, 1),
        (8, 8, 3, 1),
        (2**40, 2**40, 4, 2),
    ]:
        arguments = byref(c_uint64()), byref(pitch), width, height, element
        assert cuda.result("cuMemAllocPitch_v2", *arguments) == result


def a_context_takes_its_memory_with_it(cuda):
    def create(device):
        return cuda.make("cuCtxCreate_v2", 0, device)

    def detach_twice(context):
        pointer = cuda.allocate(100)
        cuda.call("cuCtxDetach", cuda.make("cuCtxAttach", 0))
        cuda.free(pointer)
        cuda.call("cuCtxDetach", context)

    def release_twice(context):
        pointer = cuda.allocate(100)
        assert cuda.use_device(0) == context
        cuda.call("cuDevicePrimaryCtxRelease_v2", 0)
        cuda.free(pointer)
        cuda.call("cuDevicePrimaryCtxRelease", 0)

    cuda.call("cuDevicePrimaryCtxRelease_v2", 0)
    for start, device, end in [
        (create, 0, lambda context: cuda.call("cuCtxDestroy_v2", context)),
        (create, 1, lambda context: cuda.call("cuCtxDestroy", context)),  # the same handle
        (create, 0, detach_twice),
        (cuda.use_device, 0, release_twice),
        (cuda.use_device, 0, lambda _: cuda.call("cuDevicePrimaryCtxRelease_v2", 0)),
        (cuda.use_device, 0, lambda _: cuda.call("cuDevicePrimaryCtxReset", 0)),
        (cuda.use_device, 0, lambda _: cuda.call("cuDevicePrimaryCtxReset_v2", 0)),
    ]:
        context = start(device)
        pointers = [cuda.allocate(size) for size in SIZES]
        for pointer in pointers:
            cuda.write(pointer, b"live")
        cuda.free(pointers.pop())
        assert cuda.figure("used", 1 - device) == 0
        end(context)
        assert cuda.figure("allocations") == 0
        for pointer in pointers:
            assert cuda.result("cuMemFree_v2", pointer) == INVALID_VALUE
            assert cuda.result("cuMemAdvise", pointer, 1, 5, 0) == INVALID_VALUE  # it is unmapped


def threads_keep_their_own_bytes(cuda):
    finished = []

    def work(seed):
        generator, live = random.Random(seed), {}
        cuda.use_device(seed % min(2, cuda.make("cuDeviceGetCount")))
        for _ in range(300):
            content = bytes([generator.randrange(256)]) * generator.choice([9, 5000, MiB + 9])
            pointer = cuda.allocate(len(content))
            cuda.write(pointer, content)
            live[pointer] = content
            if len(live) > 10:
                pointer = generator.choice(list(live))
                assert cuda.read(pointer, len(live[pointer])) == live.pop(pointer)
                cuda.free(pointer)
        finished.append(seed)

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished) == 4


@pytest.mark.any_driver
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    "program",
    [
        a_free_waits_for_the_owning_context_whichever_is_current,
        a_free_waits_for_peers_until_they_end,
        another_thread_never_gets_a_block_whose_free_still_waits,
        a_free_does_not_wait_for_a_former_peer,
        wrong_calls_get_the_drivers_answers,
        pitched_allocations_get_the_drivers_pitch,
        a_context_takes_its_memory_with_it,
        threads_keep_their_own_bytes,
    ],
)
def test_cudas_rules_hold(program, setup, tmp_path):
    # Otherwise malloc may map a Spillway thread's arena at addresses that were just freed.
    play(program, tmp_path, devices=2, timeout=60, MALLOC_ARENA_MAX=1, **SETUPS[setup])


def allocate_while_the_device_waits_for_the_host(cuda):
    for size in 10 * MiB, 100 * MiB:
        cuda.free(cuda.allocate(size))
    cuda.block_stream(cuda.new_stream())
    for size in 1000, 12 * MiB, 200 * MiB:
        cuda.allocate(size)
    cuda.free_bytes()


@pytest.mark.any_driver
def test_growing_never_waits_for_the_device(tmp_path):
    play(allocate_while_the_device_waits_for_the_host, tmp_path, timeout=30)


def pitched_churn(cuda):
    for _ in range(10):
        cuda.free(cuda.make("cuMemAllocPitch_v2", byref(c_uint64()), 1000, 30, 4))
    assert (cuda.figure("cuMemAlloc_v2"), cuda.figure("cuMemAllocPitch_v2")) == (1, 0)


def test_pitched_allocations_are_pooled(tmp_path):
    play(pitched_churn, tmp_path)
    assert exit_report(tmp_path)["devices"][0]["bytes_in_use_peak"] == 30 * 1024


@pytest.mark.parametrize("pool", ["adaptive", "exclusive"])
def test_a_warm_request_makes_no_heap_allocation_or_system_call(pool, tmp_path):
    status = run([PROGRAMS / "warm_path"], tmp_path, status=None, pool=pool).returncode
    if status == 77:
        pytest.skip("this kernel has no seccomp filters")
    assert status == 0


def test_that_check_fails_for_unpooled_requests(tmp_path):
    assert run([PROGRAMS / "warm_path"], tmp_path, status=None, pool="off").returncode != 0


def trim(cuda):
    kept = cuda.allocate(100)
    cuda.free(cuda.allocate(100 * MiB))
    assert device_report()["bytes_idle"] == ctypes.CDLL(None).spillway_trim() == 100 * MiB
    assert cuda.figure("used") == 2 * MiB
    cuda.free(kept)


def test_trim_returns_the_idle_pages(tmp_path):
    play(trim, tmp_path)
