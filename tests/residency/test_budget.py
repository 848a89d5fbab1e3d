"""The budget on a driver that keeps the device memory which managed pages have left."""

import math
import sys
from ctypes import c_int

import pytest

from driver import ON_DEVICE, device_report
from harness import GiB, MiB, command_for, exit_report, play, reasons_in, started, wait_until

DEVICE = 8 * GiB
HEADROOM = DEVICE // 20
GRANULE = 2 * MiB
TENSOR = 64 * MiB
PLACEMENTS = ["order", "auto", "use"]


def allocator(cuda, family):
    if family == "plain":
        return cuda.allocate, cuda.free
    return (
        lambda size: cuda.make("cuMemAllocAsync", size, None),
        lambda block: cuda.call("cuMemFreeAsync", block, None),
    )


def run_a_steady_job(cuda, family, moves):
    """It needs 1.2 times the device. Its newest half is the busiest, and two blocks come and go."""
    allocate, free = allocator(cuda, family)
    count = int(1.2 * DEVICE) // TENSOR
    kept = [allocate(TENSOR) for _ in range(count - 2)]
    # The headroom is kept in whole granules, and the launches take one more.
    most = count * TENSOR - DEVICE + math.ceil(HEADROOM / GRANULE) * GRANULE + GRANULE
    most += moves * 64 * MiB  # In a swap, this much leaves before the other memory arrives.

    def step():
        temporaries = [allocate(TENSOR) for _ in range(2)]
        for block in kept + temporaries + 3 * kept[count // 2 :]:
            assert cuda.try_launch_on(block) == 0
        cuda.call("cuCtxSynchronize")
        assert count * TENSOR - cuda.figure("used") - cuda.figure("migrated") <= most
        for block in temporaries:
            free(block)
        return True

    # Each sweep of the device thread reads the driver's figure, as each temporary does.
    step()
    if moves:
        wait_until(lambda: step() and cuda.bytes_on_host(kept[-1], TENSOR) == 0)
    faults = cuda.figure("faults")
    for _ in range(30):
        step()
    assert cuda.figure("faults") == faults
    assert device_report()["bytes_spilled_peak"] <= most
    assert device_report()["bytes_outside"] <= GRANULE
    assert cuda.figure("largest_prefetch") <= 64 * MiB


@pytest.mark.parametrize("family", ["plain", "async"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_steady_job_spills_only_its_excess_and_the_headroom(placement, family, tmp_path):
    options = {"mib": DEVICE // MiB, "placement": placement}
    play(run_a_steady_job, tmp_path, family, placement == "use", **options)


def leave_20_mib_free(cuda, size):
    blocks, left = [], DEVICE - 20 * MiB
    while left > 0:
        piece = min(size, left) if left > 200 * MiB else min(size, left, 4 * MiB)
        blocks.append((cuda.allocate(piece), piece))
        assert cuda.try_launch_on(blocks[-1][0]) == 0
        left -= piece
    cuda.make("cuModuleLoadData", b"image")
    cuda.call("cuCtxSynchronize")
    assert not any(cuda.bytes_on_host(*block) for block in blocks)
    assert 18 * MiB <= cuda.free_bytes() <= 20 * MiB  # The module may have taken a spare chunk.


@pytest.mark.parametrize("size", [16 * MiB, 100 * MiB, DEVICE])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_job_that_leaves_20_mib_free_spills_nothing(placement, size, tmp_path):
    done = play(leave_20_mib_free, tmp_path, size, mib=DEVICE // MiB, placement=placement)
    assert done.stderr == "" and reasons_in(tmp_path) == ["exit"]
    assert exit_report(tmp_path)["devices"][0]["bytes_spilled_peak"] == 0


def neighbour(cuda):
    for line in sys.stdin:
        print(cuda.try_allocate(int(line)), flush=True)


def meet_a_growing_neighbour(cuda, node):
    """Once this process has used managed memory, 126 MiB of the driver's figure are in doubt."""
    cuda.free(cuda.allocate(DEVICE + GiB))
    blocks = [cuda.allocate(TENSOR) for _ in range(DEVICE // 2 // TENSOR)]
    options = {"preload": False, "mib": DEVICE // MiB, "SIMCUDA_NODE": node}
    with started(command_for(neighbour), node, **options) as other:
        print(2 * GiB, file=other.stdin)
        assert other.stdout.readline() == "0\n"
        assert 2 * GiB <= cuda.free_bytes() <= 2 * GiB + 126 * MiB
        blocks += [cuda.allocate(TENSOR) for _ in range(DEVICE // 2 // TENSOR)]
        report = device_report()
        assert 2 * GiB - 126 * MiB <= report["bytes_outside"] <= 2 * GiB
        assert 2 * GiB - 126 * MiB <= report["bytes_spilled"] <= 2 * GiB + HEADROOM + GRANULE
        other.stdin.close()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_neighbours_growth_is_still_seen(placement, tmp_path):
    options = {"mib": DEVICE // MiB, "placement": placement, "SIMCUDA_NODE": tmp_path}
    play(meet_a_growing_neighbour, tmp_path, str(tmp_path), **options)


def be_evicted(cuda):
    block = cuda.allocate(300 * MiB)
    cuda.simulator("simcuda_occupy")(0, 100)
    on_host, faults = cuda.bytes_on_host(block, 300 * MiB), cuda.figure("faults")
    assert on_host >= 144 * MiB
    cuda.call("cuMemsetD8_v2", block, 1, 300 * MiB)
    cuda.call("cuCtxSynchronize")
    assert cuda.figure("faults") == faults and cuda.bytes_on_host(block, 300 * MiB) == on_host


def test_a_page_that_a_neighbour_has_evicted_is_read_in_place(tmp_path):
    play(be_evicted, tmp_path, mib=256)


def let_a_peer_read(cuda, family, grants_first):
    pool = cuda.make("cuDeviceGetDefaultMemPool", 0)

    def grant():
        cuda.use_device(1)
        if family == "plain":
            cuda.call("cuCtxEnablePeerAccess", cuda.primary, 0)
        else:
            cuda.call("cuMemPoolSetAccess", pool, (c_int * 3)(ON_DEVICE, 1, 3), 1)
        cuda.use_device(0)

    if grants_first:
        grant()
    block = allocator(cuda, family)[0](300 * MiB)
    if not grants_first:
        grant()
    cuda.use_device(1)
    assert cuda.try_launch_on(block) == 0
    cuda.call("cuCtxSynchronize")
    assert cuda.figure("faults", device=1) == cuda.bytes_on_host(block, GRANULE) == 0


@pytest.mark.parametrize("grants_first", [True, False])
@pytest.mark.parametrize("family", ["plain", "async"])
def test_a_peer_reads_a_spilled_block_without_moving_it(family, grants_first, tmp_path):
    play(let_a_peer_read, tmp_path, family, grants_first, mib=256, devices=2)


def ask_a_granted_pool_beside_gaps(cuda):
    pool = cuda.make("cuDeviceGetDefaultMemPool", 0)
    cuda.call("cuMemPoolSetAccess", pool, (c_int * 3)(ON_DEVICE, 1, 3), 1)
    for number, block in enumerate([cuda.allocate(4 * MiB) for _ in range(225)]):
        if number % 4:
            cuda.free(block)
    blocks = [cuda.make("cuMemAllocAsync", 4 * MiB, None) for _ in range(60)]
    cuda.use_device(1)
    assert [cuda.try_launch_on(block) for block in blocks] == [0] * 60


def test_a_pools_peer_reaches_the_blocks_that_the_pool_had_no_room_for(tmp_path):
    play(ask_a_granted_pool_beside_gaps, tmp_path, devices=2)
