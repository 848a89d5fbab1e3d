"""What a program learns about its pointers, and finds in its new blocks."""

import ctypes
import os
from ctypes import byref, c_uint, c_uint64

import pytest

from callers import Caller
from driver import (
    ATTRIBUTES,
    INVALID_CONTEXT,
    INVALID_VALUE,
    NOT_FOUND,
    RELAXED,
    device_report,
)
from harness import SETUPS, TIERS, MiB, play

HOST_MEMORY, DEVICE_MEMORY = 1, 2
SIZES = [1, 1000, 1000, MiB, 3 * MiB + 1, 3 * MiB + 1, 20 * MiB + 1]


def a_range_is_that_of_the_allocation(cuda):
    for pointer, size in [(cuda.allocate(size), size) for size in SIZES]:
        for inside in pointer, pointer + size // 2, pointer + size - 1:
            assert cuda.address_range(inside) == (pointer, size)
            assert cuda.attributes(inside, "start", "size") == [pointer, size]
            assert [cuda.attribute(inside, name) for name in ("start", "size")] == [pointer, size]
            assert cuda.make("cuMemGetAddressRange_v2", None, inside) == pointer
    cuda.call("cuCtxSetCurrent", 0)
    assert cuda.result("cuMemGetAddressRange_v2", None, None, pointer) == INVALID_CONTEXT


def a_freed_pointer_is_unknown(cuda):
    cuda.allocate(1000)
    for size in SIZES:
        pointer = cuda.allocate(size)
        cuda.free(pointer)
        assert cuda.result("cuMemGetAddressRange_v2", None, None, pointer) == NOT_FOUND
        answer = byref(c_uint64())
        assert cuda.result("cuPointerGetAttribute", answer, 2, pointer) == INVALID_VALUE
        assert cuda.attributes(pointer, "type", "context") == [0, 0]
        sync_memops = byref(c_uint(1)), ATTRIBUTES["sync_memops"]
        assert cuda.result("cuPointerSetAttribute", *sync_memops, pointer) == INVALID_VALUE


def the_device_can_use_every_block(cuda):
    names = "type", "device", "context", "device_pointer", "mapped"
    for device in range(min(2, cuda.make("cuDeviceGetCount"))):
        context = cuda.use_device(device)
        for size in SIZES[1:]:
            inside = cuda.allocate(size) + 8
            kind = HOST_MEMORY if os.environ.get("SPILLWAY_SPILL") == "pinned" else DEVICE_MEMORY
            expected = [kind, device, context, inside, 1]
            assert cuda.attributes(inside, *names) == expected
            assert [cuda.attribute(inside, name) for name in names] == expected


def no_buffer_id_comes_twice(cuda):
    ids = [cuda.attribute(cuda.make("cuMemAllocManaged", 100, 1), "buffer_id")]
    for device in range(min(2, cuda.make("cuDeviceGetCount"))):
        cuda.use_device(device)
        cuda.allocate(1000)
        for size in SIZES * 2:
            pointer = cuda.allocate(size)
            ids.append(cuda.attribute(pointer, "buffer_id"))
            assert cuda.attributes(pointer + size - 1, "buffer_id") == ids[-1:]
            cuda.free(pointer)
    assert len(set(ids)) == len(ids)


def sync_memops_belongs_to_one_allocation(cuda):
    for size in SIZES:
        first, second = cuda.allocate(size), cuda.allocate(size)
        cuda.set_sync_memops(first, 1)
        assert [cuda.attribute(each, "sync_memops") for each in (first, second)] == [1, 0]
        cuda.set_sync_memops(second, 1)
        cuda.set_sync_memops(first, 0)
        assert [cuda.attribute(each, "sync_memops") for each in (first, second)] == [0, 1]
        cuda.free(second)
        assert cuda.attribute(cuda.allocate(size), "sync_memops") == 0


@pytest.mark.any_driver
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    "program",
    [
        a_range_is_that_of_the_allocation,
        a_freed_pointer_is_unknown,
        the_device_can_use_every_block,
        no_buffer_id_comes_twice,
        sync_memops_belongs_to_one_allocation,
    ],
)
def test_queries(program, setup, tmp_path):
    play(program, tmp_path, devices=2, **SETUPS[setup])


def look_at_a_spilled_block(cuda, tier):
    """Each call that the description invites works."""
    block, stream = cuda.allocate(4 * MiB), cuda.new_stream()
    description = cuda.attributes(block, "type", "managed", "exportable", "host_pointer")
    expected = [HOST_MEMORY, 0] if tier == "pinned" else [DEVICE_MEMORY, 1]
    assert description == [*expected, 0, block]
    assert (cuda.result("cuMemAdvise", block, 4 * MiB, 3, 0) == 0) == expected[1]
    assert (cuda.result("cuMemPrefetchAsync", block, 4 * MiB, 0, stream) == 0) == expected[1]
    if hasattr(
        cuda.library, "cuMemRangeGetAttribute"
    ):  # cuda.h promises it only for managed memory.
        result = cuda.result("cuMemRangeGetAttribute", byref(c_uint64()), 4, 2, block, 4 * MiB)
        assert (result == 0) == expected[1]
    cuda.write(block, b"seen")
    cuda.call("cuCtxSynchronize")
    assert ctypes.string_at(block, 4) == b"seen"


def ask_from(cuda, name, expected):
    caller, block = Caller(cuda, name), cuda.allocate(1000)
    for attribute, answer in zip(["type", "managed"], expected):
        assert caller.result("cuPointerGetAttribute", ATTRIBUTES[attribute], c_uint64(block)) == 0
        assert caller.answer.value == answer


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cupy/_core/dlpack.cpython-312-x86_64-linux-gnu.so", [DEVICE_MEMORY, 0]),
        ("libnccl.so.2", [HOST_MEMORY, 0]),
        ("libuct_cuda.so.0", [DEVICE_MEMORY, 1]),
    ],
)
def test_callers_that_fail_on_managed_memory_are_told_less(name, expected, tmp_path):
    play(ask_from, tmp_path, name, expected, **SETUPS["managed"])


@pytest.mark.any_driver
@pytest.mark.parametrize("tier", TIERS)
def test_a_spilled_block_is_described_as_what_it_can_do(tier, tmp_path):
    play(look_at_a_spilled_block, tmp_path, tier, **SETUPS[tier])


def unset_beside_a_neighbour(cuda):
    first, second = cuda.allocate(1000), cuda.allocate(1000)
    cuda.set_sync_memops(first, 1)
    cuda.set_sync_memops(second, 0)
    assert cuda.figure("cuPointerSetAttribute") == 1


def test_sync_memops_is_never_unset_on_a_shared_page(tmp_path):
    play(unset_beside_a_neighbour, tmp_path)


def read_new_blocks(cuda, value):
    for size in SIZES:
        pointer = cuda.allocate(size)
        cuda.write(pointer, b"\7" * size)
        cuda.free(pointer)
        assert cuda.read(cuda.allocate(size), size) == bytes([value]) * size
    with cuda.capturing(cuda.make("cuStreamCreate", 0), RELAXED):
        pointer = cuda.allocate(100)
    assert cuda.read(pointer, 100) == bytes([value]) * 100
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    cuda.use_device(0)
    assert cuda.read(cuda.allocate(100), 100) == bytes([value]) * 100


@pytest.mark.any_driver
@pytest.mark.parametrize("setup", ["adaptive", "exclusive", *TIERS])
@pytest.mark.parametrize(("fill", "value"), [("zero", 0), ("poison", 0xFF)])
def test_new_blocks_are_filled(fill, value, setup, tmp_path):
    play(read_new_blocks, tmp_path, value, fill=fill, **SETUPS[setup])


def fill_beside_blocked_streams(cuda):
    cuda.block_stream(None)
    cuda.block_stream(cuda.new_stream())
    cuda.allocate(1000)
    assert device_report()["bytes_in_use"] == 1000 and cuda.figure("cuMemsetD8Async") == 1


def test_filling_waits_for_none_of_the_programs_work(tmp_path):
    play(fill_beside_blocked_streams, tmp_path, fill="zero", timeout=30)
