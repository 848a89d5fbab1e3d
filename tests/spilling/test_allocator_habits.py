"""Programs that allocate as llama.cpp, XLA and CUDA.jl do, at three times their device."""

import random
import threading
from ctypes import byref, c_uint64

import pytest

from driver import POSIX_FD, RESERVED, USED
from figures import assert_streams_add_up
from filling import assert_intact, fill
from harness import MiB, exit_report, play, spillway, warnings_in

DEVICE = 48 * MiB
GRANULE = 2 * MiB


def like_llama_cpp(cuda):
    """Weights from `cuMemAlloc`, and a pool that grows at the end of one reservation."""
    weights = fill(cuda, cuda.allocate(DEVICE // 4), DEVICE // 4)
    base, mapped = cuda.reserve(32 << 30), 0
    for size in [4 * MiB, 22 * MiB, 30 * MiB, 2 * MiB, 74 * MiB]:
        handle = cuda.create(size)
        cuda.call("cuMemMap", base + mapped, size, 0, handle, 0)
        cuda.call("cuMemRelease", handle)
        cuda.grant(base + mapped, size)
        mapped += size
    assert_intact(cuda, fill(cuda, base, mapped), weights)
    cuda.call("cuMemUnmap", base, mapped)
    cuda.call("cuMemAddressFree", base, 32 << 30)
    cuda.free(weights.address)


def like_xla(cuda):
    """One handle for its whole arena, which it finds again by its address."""
    size = 3 * DEVICE
    handle = cuda.create(size, handle_types=POSIX_FD, rdma=True)
    base = cuda.map_physical(handle, size)
    assert_intact(cuda, fill(cuda, base, size))
    assert cuda.make("cuMemRetainAllocationHandle", base + size - 1) == handle
    cuda.call("cuMemUnmap", base, size)
    for _ in range(2):
        cuda.call("cuMemRelease", handle)


def like_cuda_jl(cuda):
    """A pool of its own, and a collector that frees long after the last use."""
    pool, stream = cuda.new_pool(), cuda.new_stream()
    cuda.call("cuDeviceSetMemPool", 0, pool)
    choice, live, garbage = random.Random(1), [], []
    while (held := sum(block.size for block in live)) < 3 * DEVICE:
        size = choice.choice([100, 70_000, MiB, 3 * MiB + 5, 9 * MiB])
        address = cuda.make("cuMemAllocFromPoolAsync", size, pool, stream)
        cuda.call("cuStreamSynchronize", stream)
        choice.choice([live, garbage]).append(fill(cuda, address, size))
        while len(garbage) > choice.randrange(8):
            cuda.call("cuMemFreeAsync", garbage.pop().address, stream)
    assert cuda.pool_figure(pool, RESERVED) >= cuda.pool_figure(pool, USED) >= held
    assert_intact(cuda, *live, *garbage)
    for block in live + garbage:
        cuda.call("cuMemFreeAsync", block.address, stream)


def mix_all_three_in_threads(cuda):
    threads, finished = 4, []
    all_are_full = threading.Barrier(threads, timeout=60)

    def work(seed):
        cuda.call("cuCtxSetCurrent", cuda.primary)
        choice, stream, live = random.Random(seed), cuda.new_stream(), []

        def allocate():
            size, family = choice.randrange(1, 4) * GRANULE, choice.randrange(3)
            if family == 0:
                address = cuda.allocate(size := choice.choice([size, 5000]))
                free = "cuMemFree_v2", address
            elif family == 1:
                address = cuda.make("cuMemAllocAsync", size := choice.choice([size, 5000]), stream)
                cuda.call("cuStreamSynchronize", stream)
                free = "cuMemFreeAsync", address, stream
            else:
                address = cuda.map_physical(handle := cuda.create(size), size)
                cuda.call("cuMemRelease", handle)
                free = "cuMemUnmap", address, size
            live.append((fill(cuda, address, size), free))

        def free_any():
            block, call = live.pop(choice.randrange(len(live)))
            assert_intact(cuda, block)
            cuda.call(*call)

        while sum(block.size for block, _ in live) < 3 * DEVICE / threads:
            free_any() if live and choice.random() < 0.4 else allocate()
        all_are_full.wait()
        while live:
            free_any()
        finished.append(seed)

    workers = [threading.Thread(target=work, args=[seed]) for seed in range(threads)]
    for step in threading.Thread.start, threading.Thread.join:
        for worker in workers:
            step(worker)
    assert len(finished) == threads


CLIENTS = {
    like_llama_cpp: ["cuMemCreate"],
    like_xla: ["cuMemCreate"],
    like_cuda_jl: ["cuMemAllocAsync"],
    mix_all_three_in_threads: ["cuMemAlloc", "cuMemAllocAsync", "cuMemCreate"],
}


def assert_it_spills(client, done, folder):
    (line,) = warnings_in(done)
    assert "spills to" in line
    report = exit_report(folder)
    assert_streams_add_up(report)
    (device,) = report["devices"]
    assert device["bytes_in_use_peak"] >= 3 * DEVICE and device["bytes_in_use"] == 0
    assert device["bytes_spilled_peak"] + GRANULE >= 2 * DEVICE
    assert device["bytes_spilled_peak"] <= device["bytes_in_use_peak"]
    spilling = [name for name, call in device["calls"].items() if call["bytes_spilled_peak"]]
    assert spilling == CLIENTS[client]


@pytest.mark.parametrize("client", CLIENTS)
def test_it_fails_alone_and_finishes_under_spillway(client, tmp_path):
    if (
        client is not mix_all_three_in_threads
    ):  # Its other threads would wait for the one that fails.
        alone = play(client, tmp_path, mib=DEVICE // MiB, preload=False, status=1)
        assert alone.stderr.endswith("gave 2\n")
    assert_it_spills(client, play(client, tmp_path, mib=DEVICE // MiB), tmp_path)


@pytest.mark.any_driver
@pytest.mark.parametrize("client", CLIENTS)
def test_it_finishes_past_a_device_limit(client, tmp_path):
    assert_it_spills(client, play(client, tmp_path, device_limit=DEVICE), tmp_path)


def print_the_drivers_peak(cuda, name):
    globals()[name](cuda)
    print(cuda.figure("peak"))


@pytest.mark.parametrize(("step", "features"), [(GRANULE, ""), (32 * MiB, "coarse-pools")])
@pytest.mark.parametrize("client", CLIENTS)
def test_the_driver_never_holds_more_than_the_limit(client, step, features, tmp_path):
    """Pinned memory has no part on the device, which the simulator's peak would leave out."""
    options = {"device_limit": DEVICE, "features": features, "spill": "pinned"}
    peak = int(play(print_the_drivers_peak, tmp_path, client.__name__, **options).stdout)
    assert DEVICE / 2 < peak <= DEVICE + step * ("cuMemAllocAsync" in CLIENTS[client])


def spill_from_a_full_limit(cuda):
    cuda.allocate(DEVICE)
    cuda.allocate(GRANULE)


def test_the_probe_of_a_tier_keeps_to_the_limit_too(tmp_path):
    done = play(print_the_drivers_peak, tmp_path, "spill_from_a_full_limit", device_limit=DEVICE)
    assert int(done.stdout) == DEVICE


@pytest.mark.parametrize("client", [like_xla, like_cuda_jl])
def test_show_names_the_call_and_replay_sees_the_spill(client, tmp_path):
    play(client, tmp_path, mib=DEVICE // MiB, report="r.json", trace="t.csv")
    rows = [line.split() for line in spillway(tmp_path, "show", "r.json").stdout.splitlines()]
    (row,) = (each for each in rows if each[:1] == CLIENTS[client])
    assert row[-1] == "MiB" and float(row[-2]) >= 2 * DEVICE / MiB - 2
    for size, spills in ("48M", 4), ("400M", 0):
        replayed = spillway(tmp_path, "replay", "t.csv", "--device-size", size)
        assert replayed.stdout.count("spills") == spills and replayed.stderr == ""


def exceed_the_spill_limit(cuda):
    first = fill(cuda, cuda.make("cuMemAllocAsync", 10 * MiB, None), 10 * MiB)
    second = fill(cuda, cuda.map_physical(cuda.create(10 * MiB), 10 * MiB), 10 * MiB)
    third = fill(cuda, cuda.allocate(10 * MiB), 10 * MiB)
    assert cuda.try_create(4 * MiB) == cuda.try_allocate(4 * MiB) == 2
    assert cuda.result("cuMemAllocAsync", byref(c_uint64()), 4 * MiB, None) == 2
    assert_intact(cuda, first, second, third)


def test_one_spill_limit_covers_all_three(tmp_path):
    done = play(exceed_the_spill_limit, tmp_path, device_limit=0, spill_limit="32M")
    _, *refusals = warnings_in(done)
    assert refusals and all("exceed SPILLWAY_SPILL_LIMIT" in line for line in refusals)
    assert exit_report(tmp_path)["devices"][0]["refusals"] == 3


def keep_out_of_the_headroom(cuda):
    cuda.create(30 * MiB)
    cuda.make("cuMemAllocAsync", 30 * MiB, None)
    cuda.create(30 * MiB)
    assert cuda.figure("peak") <= DEVICE - 10 * MiB


def test_a_headroom_that_the_user_set_covers_all_three(tmp_path):
    play(keep_out_of_the_headroom, tmp_path, mib=DEVICE // MiB, headroom="10M")
