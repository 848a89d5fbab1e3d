"""Async, managed, array and virtual memory stays the driver's, and shows in the report."""

from ctypes import byref, c_size_t, c_uint64

import pytest

from driver import (
    INVALID_VALUE,
    PER_THREAD_STREAM,
    RELAXED,
    ArrayShape,
    device_report,
    spillway_report,
)
from figures import assert_streams_add_up
from harness import COMMAND, MiB, exit_report, play, run

UINT8, HALF, FLOAT, BC1, NV12 = 0x01, 0x10, 0x20, 0x91, 0xB0
LAYERED, SPARSE = 0x01, 0x40


def unpooled(entry):
    usage = entry["pools"]["unpooled"]["usage"]
    return usage["number_allocs"], usage["bytes_in_use"]


def one_of_each(cuda):
    stream = cuda.new_stream()
    pool = cuda.make("cuDeviceGetDefaultMemPool", 0)
    in_stream = cuda.make("cuMemAllocAsync", 4 * MiB, stream)
    from_pool = cuda.make("cuMemAllocFromPoolAsync", 2 * MiB, pool, stream)
    in_default = cuda.make("cuMemAllocAsync", 6 * MiB, None)
    in_own = cuda.make("cuMemAllocAsync_ptsz", 8 * MiB, None)
    managed = cuda.make("cuMemAllocManaged", 1000, 1)
    physical = cuda.make("cuMemCreate", *cuda.physical_memory(10 * MiB))
    array = cuda.make("cuArrayCreate_v2", (c_size_t * 3)(1024, 512, FLOAT | 1 << 32))

    report = spillway_report()
    assert_streams_add_up(report)
    assert unpooled(report["devices"][0]) == (7, 32 * MiB + 1000)
    assert report["devices"][0]["bytes_native"] == 32 * MiB
    assert {(each["kind"], each["name"]): unpooled(each) for each in report["streams"]} == {
        ("cuda", hex(stream)): (2, 6 * MiB),
        ("cuda", "default"): (1, 6 * MiB),
        ("thread", "main"): (4, 20 * MiB + 1000),
    }

    cuda.call("cuMemFreeAsync", in_stream, stream)
    cuda.call("cuMemFreeAsync", from_pool, stream)
    cuda.call("cuMemFreeAsync", in_own, PER_THREAD_STREAM)
    cuda.call("cuCtxSynchronize")
    cuda.free(in_default)
    cuda.free(managed)
    cuda.call("cuMemRelease", physical)
    cuda.call("cuArrayDestroy", array)


@pytest.mark.any_driver
def test_each_kind_is_counted_for_its_stream_until_it_is_freed(tmp_path):
    play(one_of_each, tmp_path)
    (device,) = exit_report(tmp_path)["devices"]
    assert (device["requests"], device["bytes_in_use"], device["bytes_leaked"]) == (7, 0, 0)


def keep_async_memory(cuda):
    print(hex(stream := cuda.new_stream()))
    cuda.make("cuMemAllocAsync", 6 * MiB, stream)


def test_show_lists_it_and_its_stream(tmp_path):
    stream = play(keep_async_memory, tmp_path, report="r.json").stdout.strip()
    shown = " ".join(run([COMMAND, "show", "r.json"], tmp_path, preload=False).stdout.split())
    assert "async, array and virtual 6.0 MiB" in shown and f"({stream}) 1 1 6.0 MiB" in shown


def leave_it_out_of_the_outside(cuda):
    cuda.make("cuModuleLoadData", b"image")
    cuda.make("cuMemAllocAsync", 100 * MiB, None)
    cuda.allocate(1000)
    device = device_report()
    figures = [device[f"bytes_{name}"] for name in ("outside", "native", "reserved", "free")]
    assert figures == [2 * MiB, 100 * MiB, 2 * MiB, cuda.figure("free")]


def let_go_of_physical_memory_step_by_step(cuda):
    cuda.call("cuCtxSetCurrent", 0)
    handles = [cuda.make("cuMemCreate", *cuda.physical_memory(2 * MiB, 1)) for _ in range(2)]
    address = cuda.make("cuMemAddressReserve", 4 * MiB, 0, 0, 0)
    for index, handle in enumerate(handles):
        cuda.call("cuMemMap", address + index * 2 * MiB, 2 * MiB, 0, handle, 0)
        cuda.call("cuMemRelease", handle)
    again = cuda.make("cuMemRetainAllocationHandle", address + 3 * MiB)
    assert cuda.result("cuMemUnmap", address + 1, 4 * MiB) == INVALID_VALUE
    for step in [("cuMemUnmap", address, 4 * MiB), ("cuMemRelease", again), ("cuInit", 0)]:
        assert device_report()["ordinal"] == 1
        assert device_report()["bytes_in_use"] == cuda.figure("used", 1)
        cuda.call(*step)
    assert device_report()["bytes_in_use_peak"] == 4 * MiB


def end_the_context(cuda):
    cuda.make("cuMemAllocManaged", 1000, 1)
    cuda.make("cuArray3DCreate_v2", byref(ArrayShape(100, 0, 0, UINT8, 1, 0)))
    lasting = cuda.make("cuMemAllocAsync", 50_000, cuda.new_stream())
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    assert [device_report()[f"bytes_{name}"] for name in ("leaked", "in_use")] == [1100, 50_000]
    cuda.free(lasting)
    assert device_report()["bytes_in_use"] == 0


def allocate_in_a_graph(cuda):
    cuda.allocate(1000)
    stream = cuda.new_stream()
    with cuda.capturing(stream, RELAXED):
        cuda.make("cuMemAllocAsync", MiB, stream)
    assert device_report()["bytes_in_use"] == 1000


def add_an_allocation_node(cuda):
    node = (c_uint64 * 32)(10)  # CU_GRAPH_NODE_TYPE_MEM_ALLOC
    node[15] = 6 * MiB  # The size follows the pool's properties and the list of grants.
    graph = cuda.make("cuGraphCreate", 0)
    cuda.make("cuGraphAddNode_v2", graph, None, None, 0, node)
    cuda.launch(graph)
    assert device_report()["bytes_in_use"] == 6 * MiB


def measure_arrays(cuda):
    cuda.allocate(1)
    for shape, levels, size in [
        (ArrayShape(64, 32, 4, HALF, 2, 0), 1, 64 * 32 * 4 * 4),
        (ArrayShape(4, 4, 4, UINT8, 1, 0), 9, 64 + 8 + 1),
        (ArrayShape(4, 4, 4, UINT8, 1, LAYERED), 3, 4 * (16 + 4 + 1)),
        (ArrayShape(64, 64, 0, BC1, 4, 0), 1, 16 * 16 * 8),
        (ArrayShape(64, 64, 0, NV12, 3, 0), 1, 64 * 96),
        (ArrayShape(64, 64, 0, FLOAT, 4, SPARSE), 1, 0),
    ]:
        array = cuda.make("cuMipmappedArrayCreate", byref(shape), levels)
        assert unpooled(device_report())[1] == size
        cuda.call("cuMipmappedArrayDestroy", array)


def use_many_streams(cuda):
    for _ in range(300):
        stream = cuda.new_stream()
        cuda.call("cuMemFreeAsync", cuda.make("cuMemAllocAsync", 100, stream), stream)
        cuda.call("cuStreamSynchronize", stream)
        cuda.call("cuStreamDestroy_v2", stream)
    assert cuda.result("cuMemAllocAsync", byref(c_uint64()), 100, stream) != 0
    report = spillway_report()
    assert len(report["streams"]) < 70 and report["devices"][0]["requests"] == 300
    assert_streams_add_up(report)


@pytest.mark.parametrize(
    "program",
    [
        leave_it_out_of_the_outside,
        let_go_of_physical_memory_step_by_step,
        end_the_context,
        allocate_in_a_graph,
        add_an_allocation_node,
        measure_arrays,
        use_many_streams,
    ],
)
def test_the_figures_follow_the_driver(program, tmp_path):
    play(program, tmp_path, devices=2)
