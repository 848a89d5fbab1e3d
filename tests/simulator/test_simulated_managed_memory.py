"""The simulator alone handles managed memory as NVIDIA's kernel driver does."""

import ctypes
import sys
from ctypes import byref, c_int, c_uint64

import pytest

from driver import ILLEGAL_ADDRESS, ON_DEVICE, ON_HOST_NODE, OUT_OF_MEMORY
from harness import MiB, command_for, play, started

HOST = -1
READ_MOSTLY, PREFER, ACCESSED_BY = 1, 3, 5
DEVICE = 512 * MiB
BATCH = 128 * MiB
SIZE = 16 * MiB


def prefetch(cuda, block, size, where):
    cuda.call("cuMemPrefetchAsync", block, size, where, None)
    cuda.call("cuCtxSynchronize")


def managed(cuda, size=SIZE, prefers=None, lies=None):
    block = cuda.make("cuMemAllocManaged", size, 1)
    if prefers is not None:
        cuda.call("cuMemAdvise", block, size, PREFER, prefers)
        cuda.call("cuMemAdvise", block, size, ACCESSED_BY, 0)
    if lies is not None:
        prefetch(cuda, block, size, lies)
    return block


def faults_of_a_pass(cuda, block, size=SIZE):
    """A kernel reads each granule."""
    before = cuda.figure("faults")
    for offset in range(0, size, 2 * MiB):
        assert cuda.try_launch_on(block + offset) == 0
    cuda.call("cuCtxSynchronize")
    return cuda.figure("faults") - before


def a_prefetch_to_the_host_frees_no_device_memory(cuda):
    block = managed(cuda, BATCH, lies=0)
    prefetch(cuda, block, BATCH, HOST)
    assert cuda.bytes_on_host(block, BATCH) == cuda.figure("unused") == BATCH
    assert cuda.free_bytes() == DEVICE - BATCH
    cuda.free(block)
    assert cuda.free_bytes() == DEVICE


def chunks_are_taken_64_at_a_time(cuda):
    managed(cuda, 2 * MiB, lies=0)
    assert cuda.free_bytes() == DEVICE - BATCH
    managed(cuda, BATCH - 2 * MiB, lies=0)
    assert cuda.free_bytes() == DEVICE - BATCH
    managed(cuda, 2 * MiB, lies=0)
    assert cuda.free_bytes() == DEVICE - 2 * BATCH


def eviction_takes_spare_unused_discarded_and_then_the_oldest(cuda):
    oldest, newer, discarded, unused = (managed(cuda, prefers=0, lies=0) for _ in range(4))
    prefetch(cuda, unused, SIZE, HOST)
    ranges = byref(c_uint64(discarded)), byref(c_uint64(SIZE))
    cuda.call("cuMemDiscardBatchAsync", *ranges, 1, 0, cuda.new_stream())
    assert faults_of_a_pass(cuda, oldest) == 0  # Neither use nor advice protects it.

    cuda.allocate(DEVICE - 4 * SIZE)
    assert (cuda.figure("unused"), cuda.figure("migrated")) == (SIZE, 3 * SIZE)
    cuda.allocate(SIZE)
    assert (cuda.figure("unused"), cuda.figure("migrated")) == (0, 3 * SIZE)
    cuda.allocate(SIZE)
    assert cuda.figure("migrated") == 2 * SIZE
    assert cuda.figure("host") == SIZE  # The discarded pages weren't copied.
    cuda.allocate(SIZE)
    assert [cuda.bytes_on_host(block, SIZE) for block in (oldest, newer)] == [SIZE, 0]
    cuda.allocate(SIZE)
    assert cuda.try_allocate(1) == OUT_OF_MEMORY  # Plain memory is never evicted.


def an_evicted_page_that_prefers_the_device_faults_back(cuda):
    block = managed(cuda, prefers=0, lies=0)
    cuda.allocate(DEVICE - SIZE + 2 * MiB)
    assert [faults_of_a_pass(cuda, block) >= 7 for _ in range(3)] == [True] * 3


def a_page_that_prefers_the_host_is_read_where_it_lies(cuda):
    block = managed(cuda, prefers=HOST, lies=0)
    assert faults_of_a_pass(cuda, block) == cuda.bytes_on_host(block, SIZE) == 0
    cuda.allocate(DEVICE - SIZE // 2)
    assert faults_of_a_pass(cuda, block) == 0 and cuda.bytes_on_host(block, SIZE) == SIZE // 2


def host_pages_are_freed_only_with_their_allocation(cuda):
    block = managed(cuda, lies=0)
    assert cuda.figure("host") == 0
    prefetch(cuda, block, SIZE, HOST)
    prefetch(cuda, block, SIZE, 0)
    assert cuda.figure("host") == cuda.figure("cgroup") == SIZE
    cuda.free(block)
    assert cuda.figure("host") == 0


def advice_populates_nothing(cuda):
    block = managed(cuda, prefers=HOST)
    assert cuda.figure("host") == 0
    assert faults_of_a_pass(cuda, block) == SIZE // (2 * MiB)
    assert (cuda.figure("host"), cuda.figure("rss")) == (SIZE, 0)
    prefetch(cuda, block, SIZE, HOST)
    assert (cuda.figure("host"), cuda.figure("rss")) == (SIZE, SIZE)


def a_prefetch_to_the_host_waits_for_its_copy_and_for_no_kernel(cuda):
    block = managed(cuda, lies=0)
    flag = cuda.block_stream(cuda.new_stream())
    cuda.call("cuMemAdvise", block, SIZE, PREFER, HOST)
    cuda.call("cuMemPrefetchAsync", block, SIZE, HOST, cuda.new_stream())
    assert cuda.bytes_on_host(block, SIZE) == cuda.figure("largest_prefetch") == SIZE
    flag.value = 1


def each_read_on_the_host_crosses_the_link(cuda):
    block, copy = managed(cuda, prefers=HOST, lies=HOST), cuda.allocate(SIZE)
    for _ in range(3):
        cuda.call("cuMemcpyDtoD_v2", copy, block, SIZE)
    cuda.call("cuCtxSynchronize")
    assert cuda.figure("link") == 3 * SIZE


def a_host_handle_is_not_charged_to_the_cgroup(cuda):
    cuda.make("cuMemCreate", SIZE, (c_int * 8)(1, 0, ON_HOST_NODE, 0), 0)
    assert (cuda.figure("host"), cuda.figure("cgroup")) == (SIZE, 0)


def a_discarded_page_reads_as_anything(cuda):
    block = managed(cuda, lies=0)
    cuda.write(block, b"kept")
    cuda.call("cuMemDiscardBatchAsync", byref(c_uint64(block)), byref(c_uint64(SIZE)), 1, 0, None)
    assert cuda.read(block, 4) != b"kept"


def a_read_mostly_page_is_not_read_in_place(cuda):
    block = managed(cuda, prefers=HOST, lies=HOST)
    cuda.call("cuMemAdvise", block, SIZE, READ_MOSTLY, 0)
    assert faults_of_a_pass(cuda, block) > 0 and cuda.figure("migrated") == SIZE


def a_kernel_needs_access_to_a_peers_memory(cuda):
    pool = cuda.new_pool()
    plain, movable = cuda.allocate(SIZE), managed(cuda, lies=0)
    pooled = cuda.make("cuMemAllocFromPoolAsync", SIZE, pool, None)
    mapped = cuda.map_physical(cuda.create(SIZE), SIZE)
    cuda.use_device(1)

    def reachable():
        results = {block: cuda.try_launch_on(block) for block in (plain, movable, pooled, mapped)}
        assert set(results.values()) <= {0, ILLEGAL_ADDRESS}
        return {block for block, result in results.items() if result == 0}

    assert reachable() == {movable}
    cuda.call("cuCtxEnablePeerAccess", cuda.primary, 0)
    assert reachable() == {movable, plain}
    cuda.call("cuMemPoolSetAccess", pool, (c_int * 3)(ON_DEVICE, 1, 3), 1)
    assert reachable() == {movable, plain, pooled}
    cuda.grant(mapped, SIZE, device=1)
    assert reachable() == {movable, plain, pooled, mapped}


@pytest.mark.parametrize(
    "program",
    [
        a_prefetch_to_the_host_frees_no_device_memory,
        chunks_are_taken_64_at_a_time,
        eviction_takes_spare_unused_discarded_and_then_the_oldest,
        an_evicted_page_that_prefers_the_device_faults_back,
        a_page_that_prefers_the_host_is_read_where_it_lies,
        host_pages_are_freed_only_with_their_allocation,
        advice_populates_nothing,
        a_prefetch_to_the_host_waits_for_its_copy_and_for_no_kernel,
        each_read_on_the_host_crosses_the_link,
        a_host_handle_is_not_charged_to_the_cgroup,
        a_discarded_page_reads_as_anything,
        a_read_mostly_page_is_not_read_in_place,
        a_kernel_needs_access_to_a_peers_memory,
    ],
)
def test_simulator(program, tmp_path):
    play(program, tmp_path, preload=False, mib=DEVICE // MiB, devices=2, timeout=30)


def fill_the_device_beside_sam(cuda, result):
    libc = ctypes.CDLL(None)
    libc.aligned_alloc.restype = c_uint64
    prefetch(cuda, libc.aligned_alloc(2 * MiB, SIZE), SIZE, 0)
    assert cuda.try_allocate(DEVICE) == result


@pytest.mark.parametrize(("features", "result"), [("sam", 0), ("sam,coherent,numa", OUT_OF_MEMORY)])
def test_sam_is_evicted_under_hmm_and_not_under_ats(features, result, tmp_path):
    options = {"preload": False, "mib": DEVICE // MiB, "features": features}
    play(fill_the_device_beside_sam, tmp_path, result, **options)


def neighbour(cuda):
    """Answers each line with how much of its managed block lies on the host."""
    cuda.allocate(2 * BATCH)
    block = managed(cuda, BATCH, prefers=HOST, lies=0)
    for _ in sys.stdin:
        print(cuda.bytes_on_host(block, BATCH), flush=True)


def share_with_a_neighbour(cuda, node):
    options = {"preload": False, "mib": DEVICE // MiB, "devices": 2, "SIMCUDA_NODE": node}
    with started(command_for(neighbour), node, **options) as other:

        def evicted():
            print(file=other.stdin)
            return int(other.stdout.readline())

        assert evicted() == 0 and cuda.free_bytes() == DEVICE - 3 * BATCH
        assert cuda.figure("free", device=1) == DEVICE
        cuda.allocate(BATCH + SIZE)
        assert evicted() == SIZE
        assert cuda.try_allocate(BATCH) == OUT_OF_MEMORY
        other.kill()
    cuda.allocate(DEVICE - BATCH - SIZE)


def test_processes_of_a_node_share_its_devices_until_they_end(tmp_path):
    options = {"preload": False, "mib": DEVICE // MiB, "devices": 2, "SIMCUDA_NODE": tmp_path}
    play(share_with_a_neighbour, tmp_path, str(tmp_path), **options)
