"""`cuMemFreeAsync` of a block from `cuMemAlloc`: it never waits, and nothing reuses it early."""

import pytest

from driver import INVALID_HANDLE, INVALID_VALUE, RELAXED, device_report
from harness import SETUPS, SIZES, MiB, exit_report, play


def it_takes_only_its_own_block(cuda):
    first, second = cuda.allocate(1000), cuda.allocate(1000)
    cuda.write(second, b"kept")
    cuda.call("cuMemFreeAsync", first, None)
    cuda.call("cuCtxSynchronize")
    assert cuda.read(second, 4) == b"kept"
    cuda.call("cuMemFreeAsync_ptsz", second, None)


def it_returns_while_the_stream_waits_for_the_host(cuda):
    pointers, stream = [cuda.allocate(size) for size in SIZES], cuda.new_stream()
    flag = cuda.block_stream(stream)
    for pointer in pointers:
        cuda.call("cuMemFreeAsync", pointer, stream)
    flag.value = 1


def its_block_stays_clear_of_earlier_work(cuda):
    for size in SIZES:
        cuda.allocate(size)
        pointer, stream = cuda.allocate(size), cuda.new_stream()
        cuda.call("cuMemsetD8Async", pointer, 0xEE, size, stream)
        cuda.call("cuMemFreeAsync", pointer, stream)
        successor = cuda.in_thread(lambda size=size: cuda.allocate(size))
        cuda.write(successor, b"\1" * size)
        cuda.call("cuStreamSynchronize", stream)
        assert cuda.read(successor, size) == b"\1" * size


def its_stream_may_end_with_another_context(cuda):
    pointer = cuda.allocate(1000)
    other = cuda.make("cuCtxCreate_v2", 0, 0)
    cuda.call("cuMemFreeAsync", pointer, cuda.new_stream())
    cuda.call("cuCtxDestroy_v2", other)
    cuda.free(cuda.allocate(1000))


def a_capture_cannot_take_it(cuda):
    pointer, stream = cuda.allocate(1000), cuda.new_stream()
    cuda.call("cuStreamBeginCapture_v2", stream, RELAXED)
    assert cuda.result("cuMemFreeAsync", pointer, stream) == INVALID_VALUE
    cuda.call("cuStreamDestroy_v2", stream)
    cuda.free(pointer)


@pytest.mark.any_driver
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    "program",
    [
        it_takes_only_its_own_block,
        it_returns_while_the_stream_waits_for_the_host,
        its_block_stays_clear_of_earlier_work,
        its_stream_may_end_with_another_context,
        a_capture_cannot_take_it,
    ],
)
def test_an_async_free(program, setup, tmp_path):
    play(program, tmp_path, timeout=30, **SETUPS[setup])


def free_in_a_stream_that_is_gone(cuda):
    pointer, stream = cuda.allocate(1000), cuda.new_stream()
    cuda.call("cuStreamDestroy_v2", stream)
    assert cuda.result("cuMemFreeAsync", pointer, stream) == INVALID_HANDLE
    assert device_report()["bytes_in_use"] == 1000
    cuda.free(pointer)


def test_a_free_that_the_driver_refuses_leaves_the_block(tmp_path):
    play(free_in_a_stream_that_is_gone, tmp_path)


def churn(cuda):
    stream = cuda.new_stream()
    for _ in range(100):
        cuda.call("cuMemFreeAsync", cuda.allocate(20 * MiB), stream)
        cuda.call("cuStreamSynchronize", stream)
    assert cuda.figure("peak") == 20 * MiB and cuda.figure("events") <= 1


@pytest.mark.parametrize("pool", ["adaptive", "exclusive", "off"])
def test_the_memory_comes_back_once_the_stream_has_passed(pool, tmp_path):
    play(churn, tmp_path, pool=pool)
    assert exit_report(tmp_path)["devices"][0]["bytes_leaked"] == 0
