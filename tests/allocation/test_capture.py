"""Stream capture. Each program passes without Spillway too."""

import threading
import time
from ctypes import byref, c_uint64, string_at

import pytest

from driver import (
    CAPTURE_INVALIDATED,
    CAPTURE_UNSUPPORTED,
    GLOBAL,
    PER_THREAD_STREAM,
    RELAXED,
    THREAD_LOCAL,
    device_report,
)
from harness import SETUPS, SIZES, MiB, play


def churn(cuda, older):
    for size in SIZES:
        cuda.free(cuda.allocate(size))
    while older:
        cuda.free(older.pop())


def a_capture_survives_what_its_mode_allows(cuda):
    target, stream = cuda.allocate(4), cuda.make("cuStreamCreate", 0)
    for value, (mode, run) in enumerate(
        [(RELAXED, lambda work: work()), (RELAXED, cuda.in_thread), (THREAD_LOCAL, cuda.in_thread)]
    ):
        older = [cuda.allocate(size) for size in SIZES]
        with cuda.capturing(stream, mode) as graph:
            cuda.call("cuMemsetD8Async", target, value + 1, 4, stream)
            run(lambda older=older: churn(cuda, older))
        cuda.launch(graph)
        assert cuda.read(target, 4) == bytes([value + 1] * 4)


def a_relaxed_thread_may_free_during_a_global_capture(cuda):
    older = [cuda.allocate(size) for size in SIZES]
    with cuda.capturing(cuda.new_stream(), GLOBAL):
        cuda.call("cuThreadExchangeStreamCaptureMode", byref(c_uint64(RELAXED)))
        churn(cuda, older)
        mode = c_uint64(GLOBAL)
        cuda.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        assert mode.value == RELAXED


def the_first_request_of_all_may_come_during_a_capture(cuda):
    with cuda.capturing(cuda.make("cuStreamCreate", 0), RELAXED):
        pointer = cuda.allocate(1000)
    cuda.write(pointer, b"mine")
    assert cuda.read(pointer, 4) == b"mine"


def a_capture_refuses_what_its_mode_forbids(cuda):
    stream = cuda.new_stream()
    for mode, run in [(THREAD_LOCAL, lambda work: work()), (GLOBAL, cuda.in_thread)]:
        for size in SIZES:
            pointer = cuda.allocate(size)
            cuda.write(pointer, b"kept")
            cuda.free(cuda.allocate(size))  # The cache could serve the next.
            for work in (
                lambda size=size: cuda.try_allocate(size),
                lambda pointer=pointer: cuda.result("cuMemFree_v2", pointer),
            ):
                with cuda.capturing(stream, mode, CAPTURE_INVALIDATED):
                    assert run(work) == CAPTURE_UNSUPPORTED
            assert cuda.read(pointer, 4) == b"kept"
            cuda.free(pointer)


def a_free_during_a_capture_still_waits(cuda):
    flag = cuda.make("cuMemHostAlloc", 8, 0)
    other = cuda.new_stream()
    for value, size in enumerate(SIZES, 1):
        pointer = cuda.allocate(size)
        with cuda.capturing(cuda.new_stream(), RELAXED):
            cuda.call("cuMemsetD8Async", flag, value, 8, other)
            cuda.free(pointer)
            assert c_uint64.from_address(flag).value & 0xFF == value


def captures_begin_while_other_threads_free(cuda):
    stop = threading.Event()

    def work():
        cuda.use_device(0)
        while not stop.is_set():
            cuda.free(cuda.allocate(1000))

    threads = [threading.Thread(target=work, daemon=True) for _ in range(2)]
    for thread in threads:
        thread.start()
    stream = cuda.new_stream()
    for _ in range(300):
        with cuda.capturing(stream, THREAD_LOCAL):
            time.sleep(0)
    assert all(thread.is_alive() for thread in threads)
    stop.set()
    for thread in threads:
        thread.join()


@pytest.mark.any_driver
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    "program",
    [
        a_capture_survives_what_its_mode_allows,
        a_relaxed_thread_may_free_during_a_global_capture,
        the_first_request_of_all_may_come_during_a_capture,
        a_capture_refuses_what_its_mode_forbids,
        a_free_during_a_capture_still_waits,
        captures_begin_while_other_threads_free,
    ],
)
def test_capture(program, setup, tmp_path):
    play(program, tmp_path, timeout=60, **SETUPS[setup])


def start_a_free(cuda):
    """Returns once a thread is about to wait for the device."""
    pointer, before = cuda.allocate(1000), cuda.figure("cuCtxSynchronize_v2")
    thread = threading.Thread(target=cuda.free, args=[pointer])
    thread.start()
    while cuda.figure("cuCtxSynchronize_v2") == before:
        time.sleep(0.001)
    return thread


def begin_while_a_free_is_on_its_way_to_the_driver(cuda):
    stream = cuda.new_stream()
    cuda.simulator("simcuda_delay")(b"cuCtxSynchronize_v2", 200)
    thread = start_a_free(cuda)
    with cuda.capturing(stream, THREAD_LOCAL):
        thread.join()


def begin_while_a_free_waits_for_this_thread(cuda):
    flag = cuda.block_stream(cuda.new_stream())
    thread = start_a_free(cuda)
    cuda.use_device(0)
    cuda.call("cuDevicePrimaryCtxRelease_v2", 0)
    with cuda.capturing(cuda.new_stream(), THREAD_LOCAL):
        flag.value = 1
        thread.join()


@pytest.mark.parametrize(
    "program",
    [begin_while_a_free_is_on_its_way_to_the_driver, begin_while_a_free_waits_for_this_thread],
)
def test_a_capture_and_another_threads_free_do_not_collide(program, tmp_path):
    play(program, tmp_path, timeout=30)


def is_pooling(cuda):
    cuda.free(cuda.allocate(1000))
    before = cuda.figure("cuMemAlloc_v2")
    cuda.free(cuda.allocate(1000))
    return cuda.figure("cuMemAlloc_v2") == before


def end_captures_in_every_way(cuda):
    def try_to_end(stream, call="cuStreamEndCapture"):
        return cuda.result(call, stream, byref(c_uint64()))

    def begin(mode=RELAXED):
        stream = cuda.new_stream()
        cuda.call("cuStreamBeginCapture_v2", stream, mode)
        return stream

    stream = begin(THREAD_LOCAL)
    assert cuda.result("cuStreamBeginCapture_v2", stream, RELAXED) != 0
    assert cuda.in_thread(lambda: try_to_end(stream) != 0 and not is_pooling(cuda))
    assert cuda.try_allocate(1) == CAPTURE_UNSUPPORTED
    assert try_to_end(stream) == CAPTURE_INVALIDATED and is_pooling(cuda)

    cuda.call("cuStreamBeginCapture_v2_ptsz", None, RELAXED)
    assert cuda.in_thread(lambda: try_to_end(PER_THREAD_STREAM)) != 0 and not is_pooling(cuda)
    assert try_to_end(PER_THREAD_STREAM) == 0 and is_pooling(cuda)

    graph = cuda.make("cuGraphCreate", 0)
    cuda.call("cuStreamBeginCaptureToGraph", stream, graph, None, None, 0, RELAXED)
    second = begin()
    cuda.call("cuStreamDestroy_v2", second)
    assert not is_pooling(cuda)
    assert try_to_end(stream, "cuStreamEndCapture_ptsz") == 0 and is_pooling(cuda)

    cuda.call("cuStreamBeginCaptureToCig", stream, None)
    assert not is_pooling(cuda)
    assert cuda.result("cuStreamEndCaptureToCig", stream) == 0 and is_pooling(cuda)

    context = cuda.make("cuCtxCreate_v2", 0, 0)
    begin()
    cuda.call("cuCtxDestroy_v2", context)
    assert is_pooling(cuda)


def test_pooling_resumes_however_the_last_capture_ends(tmp_path):
    play(end_captures_in_every_way, tmp_path)


def free_during_a_capture(cuda):
    first, second, large = cuda.allocate(MiB), cuda.allocate(MiB), cuda.allocate(900 * MiB)
    with cuda.capturing(cuda.new_stream(), RELAXED):
        cuda.free(first)
        cuda.free(large)
        assert device_report()["bytes_in_use"] == MiB
        cuda.free(cuda.allocate(900 * MiB))
    assert cuda.allocate(MiB) != first
    cuda.free(second)
    assert device_report()["bytes_idle"] == 2 * MiB


def test_a_slice_stays_bound_until_a_later_wait_and_a_page_goes_back_at_once(tmp_path):
    assert play(free_during_a_capture, tmp_path).stderr == ""


def free_during_a_capture_on_a_full_device(cuda):
    block, stream, seen = (
        cuda.allocate(2 * MiB),
        cuda.new_stream(),
        cuda.make("cuMemHostAlloc", 1, 0),
    )
    cuda.create(cuda.figure("free"))
    cuda.call("cuMemsetD8Async", seen, 7, 1, stream)
    with cuda.capturing(cuda.new_stream(), RELAXED):
        cuda.free(block)
        assert string_at(seen, 1) == b"\7"


@pytest.mark.parametrize("preload", [False, True])
def test_a_free_during_a_capture_waits_also_on_a_full_device(preload, tmp_path):
    play(free_during_a_capture_on_a_full_device, tmp_path, preload=preload)
