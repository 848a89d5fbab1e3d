"""Every driver call of a varied program fails in turn, Spillway's own among them."""

import contextlib
import ctypes
import json
import os
import re
import sys
import traceback
from ctypes import byref, c_int, c_uint64

import pytest

import driver
from driver import (
    NOT_SUPPORTED,
    OUT_OF_MEMORY,
    POSIX_FD,
    RELAXED,
    USED,
    ArrayShape,
    IpcHandle,
    spillway_report,
)
from harness import PROGRAMS, ROOT, MiB, run
from test_placement import SIZE, user_of

pytestmark = pytest.mark.faults
UNKNOWN_ERROR = 999


class Patient(driver.Cuda):
    """Makes a failed call once more, which must then succeed."""

    def call(self, name, *arguments):
        if self.result(name, *arguments) != 0:
            super().call(name, *arguments)

    @contextlib.contextmanager
    def capturing(self, stream, mode):
        self.call("cuStreamBeginCapture_v2", stream, mode)
        yield (graph := c_uint64())
        self.call("cuStreamEndCapture", stream, byref(graph))


def varied_program(cuda):
    live = {}

    def allocate(size):
        pointer = cuda.allocate(size)
        live[pointer] = os.urandom(8)
        cuda.write(pointer, live[pointer])
        return pointer

    def free_after_work(pointer, stream, call="cuMemFree_v2", *rest):
        assert cuda.read(pointer, 8) == live.pop(pointer)
        cuda.call("cuMemsetD8Async", pointer, 0xEE, 8, stream)
        cuda.call(call, pointer, *rest)

    stream = cuda.new_stream()
    peer = cuda.make("cuCtxCreate_v2", 0, 1)
    cuda.call("cuCtxEnablePeerAccess", cuda.primary, 0)
    peer_stream = cuda.new_stream()
    cuda.allocate(1000)
    cuda.call("cuCtxSetCurrent", cuda.primary)

    cuda.call("cuArrayDestroy", cuda.make("cuArray3DCreate_v2", byref(ArrayShape(8, 0, 0, 1, 1))))
    in_the_way, spilled = allocate(6 * MiB), allocate(4 * MiB)
    free_after_work(in_the_way, stream)  # The other comes back, and has to leave again.
    free_after_work(allocate(6 * MiB), stream)
    free_after_work(spilled, stream)

    allocate(1000)
    for size in 1000, 3 * MiB, 9 * MiB:  # The last one spills.
        free_after_work(allocate(size), peer_stream)
        free_after_work(allocate(size), stream, "cuMemFreeAsync", stream)
        pointer = allocate(size)
        assert cuda.address_range(pointer + 1) == (pointer, size)
        is_pinned = os.environ.get("SPILLWAY_SPILL") == "pinned"
        assert cuda.attribute(pointer, "type") in ([1, 2] if is_pinned else [2])
        cuda.set_sync_memops(pointer, 1)
        if cuda.result("cuIpcGetMemHandle", byref(IpcHandle()), pointer) != NOT_SUPPORTED:
            cuda.export(pointer)
    cuda.free(cuda.make("cuMemAllocPitch_v2", byref(c_uint64()), 100, 10, 4))
    cuda.free_bytes()

    early, capturing = allocate(1000), cuda.new_stream()
    cuda.call("cuStreamBeginCapture_v2", capturing, RELAXED)
    free_after_work(early, stream)
    cuda.free(cuda.make("cuMemAllocAsync", 100, stream))
    allocate(1000)
    cuda.call("cuStreamEndCapture", capturing, byref(c_uint64()))

    if hasattr(cuda.library, "cuGreenCtxCreate"):
        green, context = cuda.new_green_context()
        cuda.call("cuCtxSetCurrent", context)
        allocate(1000)
        cuda.call("cuCtxSetCurrent", cuda.primary)
        cuda.call("cuGreenCtxDestroy", green)
    cuda.call("cuCtxDestroy_v2", peer)

    cuda.call("cuCtxSynchronize")
    assert cuda.make("cuCtxGetCurrent") == cuda.primary
    for pointer in list(live):
        free_after_work(pointer, stream)
    ctypes.CDLL(None).spillway_trim()
    assert cuda.figure("allocations") <= 1  # a page whose release a fault has put off

    allocate(1000)
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    cuda.use_device(0)
    live.clear()
    free_after_work(allocate(1000), None)


def native_program(cuda):
    """Handles and stream-ordered blocks, on the device, on the host and on both."""
    stream, pool = cuda.new_stream(), cuda.make("cuMemPoolCreate", (c_int * 22)(1, 0, 1, 0))
    base, handles = cuda.reserve(18 * MiB), []
    for start, size in (0, 4), (4, 10), (14, 4):
        handles.append(cuda.create(size * MiB, handle_types=POSIX_FD))
        cuda.map_physical(handles[-1], size * MiB, base + start * MiB)
    marks = {base + at * MiB - 4: os.urandom(8) for at in range(2, 18, 2)}
    blocks = [cuda.make("cuMemAllocFromPoolAsync", size, pool, stream) for size in (100, 3 * MiB)]
    cuda.call("cuMemFreeAsync", blocks.pop(), stream)
    blocks.append(cuda.make("cuMemAllocAsync", 3 * MiB, stream))
    cuda.call("cuStreamSynchronize", stream)
    marks |= {block: os.urandom(8) for block in blocks}
    for address, mark in marks.items():
        cuda.write(address, mark)

    handles.append(cuda.make("cuMemRetainAllocationHandle", base + 13 * MiB))
    cuda.call("cuMemGetAllocationPropertiesFromHandle", (c_int * 8)(), handles[-1])
    assert cuda.address_range(base + 13 * MiB) == (base + 4 * MiB, 10 * MiB)
    cuda.pool_figure(pool, USED)
    for handle in handles:
        cuda.call("cuMemRelease", handle)
    assert all(cuda.read(address, 8) == mark for address, mark in marks.items())
    cuda.call("cuMemUnmap", base, 18 * MiB)
    cuda.free(blocks.pop())
    cuda.call("cuMemFreeAsync", blocks.pop(), stream)
    cuda.call("cuMemFreeAsync", cuda.make("cuMemAllocFromPoolAsync", MiB, pool, stream), stream)

    cuda.call("cuStreamBeginCapture_v2", stream, RELAXED)
    cuda.call("cuMemFreeAsync", cuda.make("cuMemAllocAsync", MiB, stream), stream)
    cuda.call("cuStreamEndCapture", stream, byref(graph := c_uint64()))
    cuda.launch(graph.value)
    cuda.call("cuCtxSynchronize")
    cuda.call("cuDeviceGraphMemTrim", 0)
    cuda.call("cuMemPoolDestroy", pool)
    ctypes.CDLL(None).spillway_trim()
    assert cuda.figure("allocations") <= 2  # pages whose release a fault has put off
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    cuda.use_device(0)


def launching_program(cuda):
    """On a full device, where Spillway reads the parameters of launches and graphs."""
    blocks = {cuda.allocate(SIZE): os.urandom(8) for _ in range(2)}
    for (block, mark), route in zip(blocks.items(), ["CUkernel", "child graph"]):
        cuda.write(block, mark)
        user_of(cuda, block, route)()
    for block, mark in blocks.items():
        assert cuda.read(block, 8) == mark
        cuda.free(block)
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    cuda.use_device(0)


def play_with_a_fault(program, skipped, error):
    """Returns how often each call was made, or None if the fault came too late to be met."""
    cuda = Patient()
    start = cuda.figure("calls")
    cuda.fail(None, error, skipped)
    program(cuda)
    met = cuda.figure("calls") - start > skipped
    cuda.fail(None, 0, times=0)

    ctypes.CDLL(None).spillway_trim()
    assert cuda.figure("allocations") == cuda.figure("used") == 0
    assert cuda.figure("advised") == cuda.figure("migrated") == 0
    assert cuda.figure("handles") == 0
    for device in spillway_report()["devices"]:
        assert device["bytes_in_use"] == device["bytes_reserved"] == device["bytes_spilled"] == 0
    mode = c_uint64(0)
    cuda.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    assert mode.value == 0
    if not met:
        print(json.dumps([name for name in own_calls() if cuda.figure(name)]), flush=True)
    return met


def sweep(program, error):
    """Each turn is a child that was forked before CUDA started."""
    ctypes.CDLL("libcuda.so.1")
    for skipped in range(100_000):
        if (child := os.fork()) == 0:
            try:
                os._exit(0 if play_with_a_fault(program, skipped, error) else 10)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 10), f"status {status} when call {skipped} failed"
        if status == 10:
            return


def own_calls():
    table = (ROOT / "interpose/driver/calls.h").read_text().split("SPILLWAY_OTHER_CALLS")[1]
    return re.findall(r"X\((\w+)\)", table)


def calls_failed(folder, error, program=varied_program, **options):
    code = f"import {__name__} as it; it.sweep(it.{program.__name__}, {error})"
    options |= {"devices": 2, "device_limit": "8M", "report": "off", "log": "off"}
    return set(json.loads(run([sys.executable, "-c", code], folder, timeout=300, **options).stdout))


@pytest.mark.parametrize("error", [UNKNOWN_ERROR, OUT_OF_MEMORY])
def test_no_failure_loses_a_byte_or_a_page(error, tmp_path):
    failed = calls_failed(tmp_path, error, spill="sam", fill="poison")
    failed |= calls_failed(tmp_path, error, spill="managed", pool="off")
    failed |= calls_failed(tmp_path, error, free="deferred", initial_pool_size="4M")
    failed |= calls_failed(tmp_path, error, pool="async", initial_pool_size="4M")
    failed |= calls_failed(tmp_path, error, pool="mapped", spill="managed")
    failed |= calls_failed(tmp_path, error, native_program)
    failed |= calls_failed(tmp_path, error, launching_program, placement="use")
    old_driver = PROGRAMS / "sim-cuda11"
    failed |= calls_failed(tmp_path, error, spill="pinned", LD_LIBRARY_PATH=old_driver)
    # One only puts another failure into words, one is for when hundreds of events are spare, and
    # one is made only under JAX and TensorFlow.
    assert set(own_calls()) - failed == {"cuGetErrorName", "cuEventDestroy_v2", "cuDeviceGetCount"}
