"""What spilling `cuMemCreate` and stream-ordered requests takes the driver to do.

As in test_facts.py, these run without Spillway: on a GPU, or else on the simulator.
"""

import json
import os
from ctypes import byref, c_int

import pytest

from driver import ON_HOST_NODE, POSIX_FD, RESERVED, USED, skip
from harness import MiB, play
from test_facts import waits_for

HOST_NUMA_ID, HAS_HOST_HANDLES = 134, 141
SIZE = 16 * MiB


def attribute(cuda, which):
    value = c_int()
    return value.value if cuda.result("cuDeviceGetAttribute", byref(value), which, 0) == 0 else 0


def create_on_host(cuda, handle_types=0):
    if not attribute(cuda, HAS_HOST_HANDLES):
        skip("the driver doesn't claim virtual memory on the host")
    node = max(attribute(cuda, HOST_NUMA_ID), 0)
    return cuda.make("cuMemCreate", SIZE, (c_int * 8)(1, handle_types, ON_HOST_NODE, node), 0)


def a_handle_on_the_host_takes_no_room_and_the_device_can_use_it(cuda):
    before = cuda.free_bytes()
    address = cuda.map_physical(create_on_host(cuda), SIZE)
    cuda.call("cuMemsetD8_v2", address, 7, SIZE)
    assert cuda.read(address + SIZE - 2, 2) == b"\7\7" and before - cuda.free_bytes() < SIZE
    print(json.dumps({name: cuda.attribute(address, name) for name in ("type", "device")}))


def a_handle_on_the_host_can_be_exported(cuda):
    handle = create_on_host(cuda, POSIX_FD)
    cuda.call("cuMemExportToShareableHandle", byref(c_int()), handle, POSIX_FD, 0)


def copies_and_sets_cross_a_seam(cuda):
    base, content = cuda.reserve(2 * SIZE), os.urandom(2 * SIZE)
    cuda.map_physical(cuda.create(SIZE), SIZE, base)
    cuda.map_physical(create_on_host(cuda), SIZE, base + SIZE)
    cuda.write(base, content)
    cuda.call("cuMemcpyDtoD_v2", copy := cuda.allocate(2 * SIZE), base, 2 * SIZE)
    cuda.call("cuMemsetD32_v2", base + SIZE - 4, 0, 2)
    assert cuda.read(copy, 2 * SIZE) == content and cuda.read(base + SIZE - 4, 8) == bytes(8)
    print(json.dumps({"one unmap across it gives": cuda.result("cuMemUnmap", base, 2 * SIZE)}))


def a_handle_keeps_its_number_and_can_be_mapped_twice(cuda):
    handle = cuda.create(SIZE)
    first, second = (cuda.map_physical(handle, SIZE) for _ in range(2))
    cuda.call("cuMemRelease", handle)
    cuda.write(first, b"both")
    assert cuda.read(second, 4) == b"both"
    assert cuda.make("cuMemRetainAllocationHandle", second + SIZE - 1) == handle


def a_pool_reuses_a_free_in_the_same_stream(cuda):
    pool, stream = cuda.new_pool(), cuda.new_stream()
    for _ in range(8):
        block = cuda.make("cuMemAllocFromPoolAsync", 4 * SIZE, pool, stream)
        cuda.call("cuMemFreeAsync", block, stream)
    assert cuda.pool_figure(pool, RESERVED) == 4 * SIZE
    print(json.dumps({"used before the stream is waited for": cuda.pool_figure(pool, USED)}))
    cuda.make("cuMemAllocFromPoolAsync", 1, small := cuda.new_pool(), stream)
    assert cuda.pool_figure(small, RESERVED) <= 32 * MiB


def nothing_that_an_async_spill_calls_waits(cuda):
    pool, stream = cuda.new_pool(), cuda.new_stream()
    cuda.free(cuda.make("cuMemAllocManaged", SIZE, 1))
    calls = {
        "trim": lambda: cuda.call("cuMemPoolTrimTo", pool, 0),
        "free memory": cuda.free_bytes,
        "managed": lambda: cuda.make("cuMemAllocManaged", SIZE, 1),
        "pinned": lambda: cuda.make("cuMemHostAlloc", SIZE, 3),
    }
    assert [name for name, call in calls.items() if waits_for(cuda, stream, call)] == []


FACTS = [
    a_handle_on_the_host_takes_no_room_and_the_device_can_use_it,
    a_handle_on_the_host_can_be_exported,
    copies_and_sets_cross_a_seam,
    a_handle_keeps_its_number_and_can_be_mapped_twice,
    a_pool_reuses_a_free_in_the_same_stream,
    nothing_that_an_async_spill_calls_waits,
]


@pytest.mark.parametrize("fact", FACTS)
def test_belief(fact, tmp_path, record_property):
    if seen := play(fact, tmp_path, preload=False, timeout=40).stdout:
        record_property("seen", seen)
