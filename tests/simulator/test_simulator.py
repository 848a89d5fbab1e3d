"""The simulator is strict enough to show the faults that the other tests look for."""

import ctypes
from ctypes import byref, c_uint64
from pathlib import Path

import pytest

from driver import GLOBAL, INVALID_VALUE, NOT_READY, OUT_OF_MEMORY, RELAXED, THREAD_LOCAL
from harness import MiB, play


def memory_is_rounded_and_finite(cuda):
    small = [cuda.allocate(500), cuda.allocate(500)]
    assert small[1] - small[0] == 512
    assert cuda.allocate(2 * MiB + 1) % (2 * MiB) == 0
    assert cuda.free_bytes() == 58 * MiB
    assert cuda.try_allocate(58 * MiB + 1) == OUT_OF_MEMORY
    assert cuda.result("cuMemsetD8_v2", small[0], 1, 501) == INVALID_VALUE


def work_runs_only_when_something_waits(cuda):
    pointer, stream, event = cuda.allocate(4), cuda.new_stream(), cuda.make("cuEventCreate", 0)
    flag = cuda.block_stream(stream)
    cuda.call("cuMemsetD8Async", pointer, 7, 4, stream)
    cuda.call("cuEventRecord", event, stream)
    assert [cuda.result("cuEventQuery", event) for _ in range(3)] == [NOT_READY] * 3
    flag.value = 1
    assert cuda.read(pointer, 4) == bytes(4)
    cuda.call("cuStreamWaitEvent", None, event, 0)
    assert cuda.read(pointer, 4) == b"\7" * 4


def advice_takes_room_once_touched_and_until_unmapped(cuda):
    libc = ctypes.CDLL(None)
    libc.mmap.restype = c_uint64
    base = libc.mmap(None, c_uint64(8 * MiB), 3, 0x22, -1, c_uint64(0))
    cuda.call("cuMemAdvise", base, 8 * MiB, 3, 0)
    assert (cuda.figure("advised"), cuda.free_bytes()) == (8 * MiB, 64 * MiB)
    cuda.call("cuMemsetD8_v2", base, 1, 4 * MiB)
    cuda.call("cuCtxSynchronize")
    assert cuda.figure("migrated") == 4 * MiB
    assert libc.mmap(c_uint64(base), c_uint64(8 * MiB), 3, 0x32, -1, c_uint64(0)) == base
    assert cuda.figure("advised") == cuda.figure("migrated") == 0
    cuda.allocate(64 * MiB)


def captured_work_runs_when_its_graph_does(cuda):
    pointer, stream, graph = cuda.allocate(4), cuda.new_stream(), c_uint64()
    cuda.call("cuStreamBeginCapture_v2", stream, GLOBAL)
    cuda.call("cuMemsetD8Async", pointer, 7, 4, stream)
    cuda.call("cuStreamEndCapture", stream, byref(graph))
    cuda.call("cuCtxSynchronize")
    assert cuda.read(pointer, 4) == bytes(4)
    cuda.call("cuGraphLaunch", cuda.make("cuGraphInstantiateWithFlags", graph, 0), None)
    assert cuda.read(pointer, 4) == b"\7" * 4


def captures_forbid_what_cuda_says(cuda):
    stream = cuda.new_stream()

    def during(mode, call):
        cuda.call("cuStreamBeginCapture_v2", stream, mode)
        return call(), cuda.result("cuStreamEndCapture", stream, byref(c_uint64()))

    def allocate_elsewhere():
        return cuda.in_thread(lambda: cuda.try_allocate(1))

    assert during(THREAD_LOCAL, lambda: cuda.try_allocate(1)) == (900, 901)
    assert during(RELAXED, lambda: cuda.try_allocate(1)) == (0, 0)
    assert during(GLOBAL, allocate_elsewhere) == (900, 901)
    assert during(THREAD_LOCAL, allocate_elsewhere) == (0, 0)
    assert during(RELAXED, lambda: cuda.result("cuCtxSynchronize")) == (900, 901)


def importer(cuda, handle, expected):
    base = cuda.open_handle(handle)
    assert cuda.open_handle(handle) == base
    cuda.call("cuIpcCloseMemHandle", base)
    assert cuda.read(base, len(expected)) == expected
    cuda.write(base, b"back")
    cuda.call("cuCtxSynchronize")


def a_handle_opens_its_whole_allocation_in_another_process(cuda):
    cuda.allocate(100)
    pointer = cuda.allocate(100)
    cuda.write(pointer, b"sent")
    cuda.call("cuCtxSynchronize")
    play(importer, Path.cwd(), cuda.export(pointer + 50), b"sent", preload=False)
    assert cuda.read(pointer, 4) == b"back"


@pytest.mark.parametrize(
    "program",
    [
        memory_is_rounded_and_finite,
        work_runs_only_when_something_waits,
        advice_takes_room_once_touched_and_until_unmapped,
        captured_work_runs_when_its_graph_does,
    ],
)
def test_simulator(program, tmp_path):
    play(program, tmp_path, preload=False, mib=64)
