"""Stream-ordered requests that their pool has no room for."""

import random
from ctypes import CDLL, byref, c_int, c_uint64, create_string_buffer

import pytest

from callers import PYTORCH, Caller
from driver import (
    MOST_RESERVED,
    MOST_USED,
    ON_DEVICE,
    OUT_OF_MEMORY,
    PER_THREAD_STREAM,
    POSIX_FD,
    RELAXED,
    RESERVED,
    USED,
    device_report,
)
from harness import SETUPS, TIERS, MiB, exit_report, play, wait_until, warnings_in
from test_contracts import leave_gaps

SIZE = 8 * MiB


def allocate(cuda, stream, size=SIZE):
    return cuda.make("cuMemAllocAsync", size, stream)


def run_ahead_of_the_gpu(cuda):
    """Any wait for the stream would hang."""
    cuda.free(cuda.allocate(2 * MiB))
    stream, results = cuda.new_stream(), cuda.make("cuMemHostAlloc", 100, 0)
    flag = cuda.block_stream(stream)
    for step in range(100):
        block = allocate(cuda, stream, 3 * SIZE)
        cuda.call("cuMemsetD8Async", block, step, 3 * SIZE, stream)
        cuda.call("cuMemcpyDtoHAsync_v2", results + step, block + SIZE, 1, stream)
        cuda.call("cuMemFreeAsync", block, stream)
    cuda.free(allocate(cuda, cuda.new_stream(), 3 * SIZE))
    assert device_report()["bytes_spilled_peak"] <= 6 * SIZE
    flag.value = 1
    cuda.call("cuStreamSynchronize", stream)
    assert cuda.read(results, 100) == bytes(range(100))
    wait_until(lambda: device_report()["bytes_spilled"] == 0)


@pytest.mark.parametrize("tier", TIERS)
def test_it_never_waits_and_reuses_blocks_in_stream_order(tier, tmp_path):
    play(run_ahead_of_the_gpu, tmp_path, mib=16, spill=tier, timeout=60)


def free_in_one_stream_and_allocate_in_another(cuda):
    first, second = cuda.new_stream(), cuda.new_stream()
    flag = cuda.block_stream(first)
    freed = allocate(cuda, first)
    cuda.call("cuMemsetD8Async", freed, 1, SIZE, first)
    cuda.call("cuMemFreeAsync", freed, first)
    cuda.write(kept := allocate(cuda, second), b"kept")
    flag.value = 1
    cuda.call("cuCtxSynchronize")
    assert cuda.read(kept, 4) == b"kept"


@pytest.mark.any_driver
def test_another_stream_gets_a_block_only_once_its_work_has_ended(tmp_path):
    play(free_in_one_stream_and_allocate_in_another, tmp_path, device_limit=0)


def ask_while_the_cache_is_in_the_way(cuda, cached, size):
    for block in [cuda.allocate(each * MiB) for each in cached]:
        cuda.free(block)
    flag = cuda.block_stream(stream := cuda.new_stream())
    block = allocate(cuda, stream, size * MiB)
    flag.value = 1
    cuda.write(block + size * MiB - 4, b"last")
    cuda.call("cuMemFreeAsync", block, stream)


@pytest.mark.parametrize("cached", [[60], [30, 30]])
@pytest.mark.parametrize("setup", ["adaptive", "cuda11", "mapped", "async"])
def test_spillways_own_cache_causes_neither_a_wait_nor_a_spill(cached, setup, tmp_path):
    options = {"mib": 64, "timeout": 60, **SETUPS[setup]}
    done = play(ask_while_the_cache_is_in_the_way, tmp_path, cached, 58, **options)
    assert done.stderr == "" and exit_report(tmp_path)["devices"][0]["bytes_spilled_peak"] == 0


def follow_the_pools_figures(cuda):
    pool, stream = cuda.new_pool(), cuda.new_stream()

    def figures():
        cuda.call("cuStreamSynchronize", stream)
        return [cuda.pool_figure(pool, each) // SIZE for each in (USED, MOST_USED, MOST_RESERVED)]

    blocks = [cuda.make("cuMemAllocFromPoolAsync", SIZE, pool, stream) for _ in range(5)]
    assert [cuda.attribute(block, "pool") for block in blocks] == [pool] * 5
    assert cuda.pool_figure(pool, RESERVED) == 5 * SIZE
    cuda.call("cuMemFreeAsync", blocks.pop(), stream)
    assert figures() == [4, 5, 5]
    cuda.free(blocks.pop())
    cuda.call("cuMemPoolSetAttribute", pool, MOST_USED, byref(c_uint64()))
    assert figures()[0] == 3 and figures()[1] <= 3
    cuda.call("cuMemPoolDestroy", pool)
    for block in blocks:
        cuda.free(block)


@pytest.mark.parametrize("options", [{"preload": False}, {"mib": 18}, {"device_limit": "18M"}])
def test_the_pools_figures_add_up_as_on_a_roomy_device(options, tmp_path):
    play(follow_the_pools_figures, tmp_path, **options)


def allocate_beside_a_pools_cache(cuda):
    block = cuda.make("cuMemAllocFromPoolAsync", 4 * SIZE, cuda.new_pool(), None)
    cuda.call("cuMemFreeAsync", block, None)
    cuda.call("cuCtxSynchronize")
    cuda.allocate(4 * SIZE)
    assert cuda.figure("peak") == 4 * SIZE


def test_a_pools_cache_counts_against_the_limit_and_goes_back_first(tmp_path):
    assert play(allocate_beside_a_pools_cache, tmp_path, device_limit=5 * SIZE).stderr == ""


def outgrow_an_exportable_pool(cuda):
    arguments = byref(c_uint64()), 3 * SIZE, cuda.new_pool(POSIX_FD), None
    assert cuda.result("cuMemAllocFromPoolAsync", *arguments) == OUT_OF_MEMORY


@pytest.mark.parametrize("options", [{"mib": 16}, {"device_limit": "16M"}])
def test_an_exportable_pool_stays_the_drivers(options, tmp_path):
    (line,) = warnings_in(play(outgrow_an_exportable_pool, tmp_path, **options))
    assert "by cuMemAllocAsync can't spill" in line and "exported" in line


def count_refusals(cuda, library, expected):
    caller, refusals = Caller(cuda, library), 0
    while caller.result("cuMemAllocAsync", 3 * SIZE, None) != 0:
        refusals += 1
    assert refusals == expected


@pytest.mark.parametrize(
    ("library", "setting", "refusals"),
    [(PYTORCH, "auto", 0), (PYTORCH, "on", 0), ("libmine.so", "auto", 0), ("libmine.so", "on", 1)],
)
def test_only_a_caller_that_asks_again_is_refused_first(library, setting, refusals, tmp_path):
    play(count_refusals, tmp_path, library, refusals, mib=16, refuse_first=setting)


def launch_a_graph_that_allocates(cuda):
    stream = cuda.new_stream()
    with cuda.capturing(stream, RELAXED) as graph:
        cuda.call("cuMemFreeAsync", allocate(cuda, stream), stream)
    for _ in range(3):
        cuda.launch(graph.value)
    calls = device_report()["calls"]
    assert (calls["cuGraphLaunch"]["requests"], calls["cuMemAllocAsync"]["requests"]) == (1, 0)
    assert device_report()["bytes_native"] == calls["cuGraphLaunch"]["bytes_in_use"] == SIZE
    assert cuda.free_bytes() == 0
    cuda.call("cuDeviceGraphMemTrim", 0)
    assert device_report()["bytes_in_use"] == 0 and cuda.free_bytes() == 4 * MiB


def test_a_graphs_memory_stays_the_drivers_and_is_counted(tmp_path):
    assert play(launch_a_graph_that_allocates, tmp_path, device_limit="4M").stderr == ""


def reset_and_allocate_again(cuda):
    """Prints how many of the stream-ordered blocks kept their bytes, and how many gave errors."""
    leave_gaps(cuda)
    blocks = [allocate(cuda, None, 4 * MiB) for _ in range(60)]
    for number, block in enumerate(blocks):
        cuda.write(block, b"block %2d" % number)
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    cuda.use_device(0)
    for _ in range(200):
        cuda.write(cuda.allocate(4 * MiB), b"another.")
    kept = 0
    for number, block in enumerate(blocks):
        seen = create_string_buffer(8)
        if cuda.result("cuMemcpyDtoH_v2", seen, block, 8) == 0:
            assert seen.raw == b"block %2d" % number
            cuda.call("cuMemFreeAsync", block, None)
            kept += 1
    cuda.call("cuCtxSynchronize")
    print(kept, len(blocks) - kept)


@pytest.mark.parametrize("options", [{}, {"spill": "sam"}, {"placement": "use"}])
def test_blocks_keep_their_bytes_through_a_reset_though_gaps_made_them_spill(options, tmp_path):
    done = play(reset_and_allocate_again, tmp_path, mib=1024, **options)
    assert done.stdout == "60 0\n" and "a context has ended" not in done.stderr
    (device,) = exit_report(tmp_path)["devices"]
    assert device["calls"]["cuMemAllocAsync"]["bytes_in_use"] == 0
    assert device["bytes_spilled_peak"] > 0 or "placement" in options


@pytest.mark.parametrize("options", [{"spill": "pinned"}, SETUPS["cuda11"]])
def test_blocks_that_had_to_end_with_their_context_give_errors_and_a_line(options, tmp_path):
    done = play(reset_and_allocate_again, tmp_path, mib=1024, **options)
    assert all(int(count) > 0 for count in done.stdout.split())
    assert "a context has ended with stream-ordered blocks" in warnings_in(done)[-1]


def outlive_a_destroyed_context(cuda):
    context = cuda.make("cuCtxCreate_v2", 0, 0)
    blocks = [allocate(cuda, None) for _ in range(2)]
    cuda.write(blocks[1], b"kept")
    cuda.call("cuCtxDestroy_v2", context)
    cuda.free(blocks[0])
    assert cuda.read(blocks[1], 4) == b"kept"
    cuda.call("cuMemFreeAsync", blocks[1], None)
    cuda.call("cuCtxSynchronize")
    wait_until(lambda: device_report()["bytes_spilled"] == cuda.figure("host") == 0)


def test_spilled_blocks_go_back_when_they_are_freed_after_their_context(tmp_path):
    play(outlive_a_destroyed_context, tmp_path, device_limit=0)


VARYING_SIZES = {
    "small and growing": range(1000, 1000_001, 1000),
    "large and growing": range(20_000, 20_000_001, 20_000),
    "random": random.Random(1).sample(range(1, 20 * MiB), 1000),
}


def vary_a_temporary_behind_a_busy_stream(cuda, sizes, stream):
    stream = stream or cuda.new_stream()
    flag = cuda.block_stream(stream)
    sizes = VARYING_SIZES[sizes]
    for size in sizes:
        cuda.call("cuMemFreeAsync", allocate(cuda, stream, size), stream)
    assert cuda.figure("cuEventQuery") < 5 * len(sizes)
    assert device_report()["bytes_spilled_peak"] <= 4 * max(*sizes, MiB) + 16 * MiB
    flag.value = 1


@pytest.mark.parametrize("stream", [None, PER_THREAD_STREAM])
@pytest.mark.parametrize("sizes", VARYING_SIZES)
def test_temporaries_of_varying_size_cost_no_more_as_they_go_on(sizes, stream, tmp_path):
    play(vary_a_temporary_behind_a_busy_stream, tmp_path, sizes, stream, device_limit=0)


def ask_in_a_resident_window_beside_spilled_pages(cuda):
    for number, block in enumerate([allocate(cuda, None, MiB) for _ in range(100)]):
        if number % 2 == 0:
            cuda.call("cuMemFreeAsync", block, None)
    for number, block in enumerate([cuda.allocate(MiB) for _ in range(100)]):
        if number % 2 == 0:
            cuda.free(block)
    CDLL(None).spillway_push_mode(3)
    block, served = c_uint64(), []
    while cuda.result("cuMemAllocAsync", byref(block), MiB, None) == 0:
        served.append(block.value)
    assert not any(cuda.attribute(each, "managed") for each in served) and served


def test_a_resident_window_gets_no_movable_memory_under_placement_by_use(tmp_path):
    play(ask_in_a_resident_window_beside_spilled_pages, tmp_path, mib=256, placement="use")


def grant_a_peer_after_the_gaps(cuda):
    leave_gaps(cuda)
    pool = cuda.new_pool()
    blocks = [cuda.make("cuMemAllocFromPoolAsync", 4 * MiB, pool, None) for _ in range(60)]
    cuda.call("cuMemPoolSetAccess", pool, (c_int * 3)(ON_DEVICE, 1, 3), 1)
    cuda.use_device(1)
    assert [cuda.try_launch_on(block) for block in blocks] == [0] * 60


def test_a_later_grant_covers_every_block_that_was_served_for_the_pool(tmp_path):
    play(grant_a_peer_after_the_gaps, tmp_path, mib=1024, devices=2)
