"""SPILLWAY_PLACEMENT=use, and the estimate of what spilling costs."""

import collections
import ctypes
import mmap
import os
import random
import re
import time
from ctypes import addressof, byref, c_size_t, c_uint64, c_void_p

import pytest

from callers import COMMUNICATION, Caller
from controls import CONTROLLED, pass_time
from driver import NOT_SUPPORTED, RELAXED, IpcHandle, device_report
from figures import assert_streams_add_up
from harness import PROGRAMS, MiB, exit_report, play, spillway, wait_until, warnings_in

NOT_INITIALIZED = 3
SIZE = 16 * MiB
USE = {"placement": "use", "mib": 72}


def on_host(cuda, block, size=SIZE):
    return cuda.bytes_on_host(block, size)


def at_the_end_of_a_page(content):
    """Reading past it would crash."""
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    pages[mmap.PAGESIZE - len(content) : mmap.PAGESIZE] = content
    end = addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(c_void_p(end), c_size_t(mmap.PAGESIZE), 0) == 0
    kept.append(pages)
    return end - len(content)


kept = []


def copies_within(block, stream):
    """Calls that copy the block's second half over its first."""
    half, row = SIZE // 2, 4096
    to, source, count = (byref(c_uint64(each)) for each in (block, block + half, half))
    rows = half // row
    # The structures of cuda.h, word by word. Memory type 2 is the device's.
    flat = (c_uint64 * 16)(0, rows, 2, 0, block, 0, row, 0, 0, 2, 0, block, 0, row, row, rows)
    side = [0, 0, 0, 2, 0, block, 0, 0, row, rows]
    solid = (c_uint64 * 25)(0, 0, 1, *side[2:], 0, *side, row, rows, 1)
    batched = (c_uint64 * 14)(1, block + half, 0, 0, 0, 1, block, 0, 0, 0, row, rows, 1, 1)
    return {
        "copy": ("cuMemcpyDtoDAsync_v2", block, block + half, half, stream),
        "unaligned": ("cuMemcpy2DUnaligned_v2", flat),
        "3D peer": ("cuMemcpy3DPeer", solid),
        "batch": ("cuMemcpyBatchAsync_v2", to, source, count, 1, None, None, 0, stream),
        "3D batch": ("cuMemcpy3DBatchAsync_v2", 1, batched, 0, stream),
        "attributes": ("cuMemcpyWithAttributesAsync", block, block + half, half, None, stream),
        "3D attributes": ("cuMemcpy3DWithAttributesAsync", batched, 0, stream),
    }


def user_of(cuda, block, route):
    """A function that uses the block once. A kernel has its pointer inside a struct."""
    struct = bytes(8) + block.to_bytes(8, "little") + bytes(4)
    parameters = (c_uint64 * 2)(*map(at_the_end_of_a_page, (bytes(4), struct)))
    function = cuda.new_kernel(4, len(struct), is_library_kernel=route == "CUkernel")
    shape, stream = [*[1] * 6, 0], cuda.new_stream()
    packed, size = at_the_end_of_a_page(bytes(8) + struct), c_size_t(8 + len(struct))
    extra = (c_uint64 * 5)(1, packed, 2, addressof(size), 0)
    kept.extend([size, parameters])
    plain = "cuLaunchKernel", function, *shape, stream, parameters, None
    if route in ("graph", "child graph"):
        with cuda.capturing(stream, RELAXED) as graph:
            cuda.call(*plain)
        if route == "child graph":
            child, graph = graph, c_uint64(cuda.make("cuGraphCreate", 0))
            cuda.make("cuGraphAddChildGraphNode", graph, None, 0, child)
        plain = "cuGraphLaunch", cuda.make("cuGraphInstantiateWithFlags", graph, 0), stream
    call = {
        "Ex": ("cuLaunchKernelEx_ptsz", (c_uint64 * 8)(), function, parameters, None),
        "cooperative": ("cuLaunchCooperativeKernel", function, *shape, stream, parameters),
        "extra": ("cuLaunchKernel", function, *shape, stream, None, extra),
        "set": ("cuMemsetD32Async", block, 0, SIZE // 4, stream),
        **copies_within(block, stream),
    }.get(route, plain)
    return lambda: cuda.call(*call)


def use_in_controlled_time_until(use, condition):
    for _ in range(1000):
        for _ in range(10):
            use()
        pass_time(0.005)
        if condition():
            return
    raise AssertionError("it never happened")


def use_until(use, condition):
    def once():
        for _ in range(10):
            use()
        return condition()

    wait_until(once)


def outgrow(cuda, allocate=None, is_uploaded=True):
    """The last two of these lie on the host. A copy into a block shows Spillway its extent."""
    blocks = [(allocate or cuda.allocate)(SIZE) for _ in range(6)]
    for block in blocks if is_uploaded else ():
        cuda.write(block, bytes(SIZE))
    cuda.call("cuCtxSynchronize")
    assert on_host(cuda, blocks[-1]) == SIZE
    return blocks


def use_the_newest(cuda, route):
    blocks = outgrow(cuda)
    use_until(user_of(cuda, blocks[-1], route), lambda: on_host(cuda, blocks[-1]) == 0)
    assert cuda.figure("migrated") <= 68 * MiB


ROUTES = ["plain", "Ex", "cooperative", "extra", "CUkernel", "graph", "child graph", "set"]
ROUTES += copies_within(0, None)


@pytest.mark.parametrize("route", ROUTES)
def test_what_is_used_by_any_route_comes_to_the_device(route, tmp_path):
    play(use_the_newest, tmp_path, route, **USE)


def change_the_hot_set(cuda, family):
    def allocate(size):
        return cuda.make("cuMemAllocAsync", size, None)

    blocks = outgrow(cuda, allocate if family == "async" else None)
    for number, block in enumerate(blocks):
        cuda.write(block + SIZE - 1, bytes([number]))
    for hot in blocks[3:], blocks[:3]:
        users = [user_of(cuda, block, "plain") for block in hot]
        use_in_controlled_time_until(
            lambda users=users: [use() for use in users],
            lambda hot=hot: not any(on_host(cuda, block) for block in hot),
        )
        assert cuda.figure("migrated") <= 60 * MiB
    pass_time(0.5)
    before = [on_host(cuda, block) for block in blocks]
    pass_time(10)
    assert [on_host(cuda, block) for block in blocks] == before  # A pause changes nothing.
    assert sum(before) == device_report()["bytes_spilled"]
    assert [cuda.read(block + SIZE - 1, 1)[0] for block in blocks] == list(range(6))
    for block in blocks:
        cuda.free(block)


@pytest.mark.parametrize(
    ("family", "tier"), [("plain", "managed"), ("plain", "sam"), ("async", "managed")]
)
def test_placement_follows_the_hot_set_within_the_limit(family, tier, tmp_path):
    options = {"placement": "use", "device_limit": "60M", "spill": tier}
    play(change_the_hot_set, tmp_path, family, **options, **CONTROLLED)
    assert_streams_add_up(exit_report(tmp_path))


def capture_meanwhile(cuda):
    blocks = outgrow(cuda)
    use, stream = user_of(cuda, blocks[-1], "plain"), cuda.new_stream()
    cuda.fail("cuMemPrefetchAsync", NOT_SUPPORTED, times=1_000_000)
    for _ in range(40):
        use()
        pass_time(0.05)
    cuda.fail("cuMemPrefetchAsync", NOT_SUPPORTED, times=0)
    with cuda.capturing(stream, RELAXED):
        before = cuda.figure("cuMemPrefetchAsync")
        pass_time(2)
        assert cuda.figure("cuMemPrefetchAsync") == before
        assert on_host(cuda, blocks[-1]) == SIZE
    pass_time(2)
    assert on_host(cuda, blocks[-1]) == 0


def test_a_move_that_is_due_waits_for_the_end_of_a_capture(tmp_path):
    play(capture_meanwhile, tmp_path, **USE, **CONTROLLED)


def move_beside_a_blocked_stream(cuda):
    blocks = outgrow(cuda)
    flag = cuda.block_stream(cuda.new_stream())
    use_until(user_of(cuda, blocks[-1], "plain"), lambda: on_host(cuda, blocks[-1]) == 0)
    flag.value = 1


def unload_a_kernel(cuda):
    """Its handle then goes to one with a smaller parameter."""
    block = outgrow(cuda)[-1]
    module = cuda.make("cuModuleLoadData", b"image")
    functions = set()
    for size in 4000, 8:
        functions.add(function := cuda.new_kernel(size))
        parameters = (c_uint64 * 1)(at_the_end_of_a_page(block.to_bytes(size, "little")))
        cuda.call("cuLaunchKernel", function, *[1] * 6, 0, None, parameters, None)
        if size > 8:
            cuda.call("cuModuleUnload", module)
    assert len(functions) == 1


def launch_many_kernels(cuda):
    """More than the library keeps at hand. Reading one by another's layout would fault."""
    block = outgrow(cuda)[-1]
    ends = {size: at_the_end_of_a_page(block.to_bytes(size, "little")) for size in (8, 800, 4000)}
    sizes = random.Random(1).choices(list(ends), k=4200)
    for function, size in 2 * [(cuda.new_kernel(size), size) for size in sizes]:
        cuda.call("cuLaunchKernel", function, *[1] * 6, 0, None, (c_uint64 * 1)(ends[size]), None)


def make_room_for_a_communication_library(cuda):
    outgrow(cuda)
    nccl = Caller(cuda, COMMUNICATION[0])
    assert nccl.result("cuMemAlloc_v2", SIZE) == 0
    cuda.export(nccl.answer.value)
    assert cuda.figure("migrated") + SIZE <= 72 * MiB


def reset_while_it_moves(cuda):
    for _ in range(8):
        use = user_of(cuda, outgrow(cuda)[-1], "plain")
        end = time.monotonic() + 0.15
        use_until(use, lambda end=end: time.monotonic() > end)
        cuda.call("cuDevicePrimaryCtxReset_v2", 0)
        cuda.use_device(0)
    assert cuda.figure("migrated") == device_report()["bytes_spilled"] == 0


def fork_while_it_moves(cuda):
    block = outgrow(cuda)[-1]
    use = user_of(cuda, block, "plain")

    def use_and_fork():
        use()
        if (child := os.fork()) == 0:
            os._exit(cuda.result("cuMemsetD8_v2", block, 0, SIZE))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == NOT_INITIALIZED

    use_until(use_and_fork, lambda: on_host(cuda, block) == 0)


# These also run under the sanitizers, in whose runtimes a forked child can hang.
PROGRAMS_THAT_MOVE = [
    unload_a_kernel,
    launch_many_kernels,
    make_room_for_a_communication_library,
    reset_while_it_moves,
    move_beside_a_blocked_stream,
]


@pytest.mark.parametrize("program", [*PROGRAMS_THAT_MOVE, fork_while_it_moves])
def test_moving_disturbs_nothing(program, tmp_path):
    play(program, tmp_path, **USE)


def export(cuda):
    assert (
        cuda.result("cuIpcGetMemHandle", byref(IpcHandle()), cuda.allocate(SIZE)) == NOT_SUPPORTED
    )


def create_twice(cuda):
    cuda.create(SIZE)
    cuda.create(SIZE)


def allocate_plain_memory(cuda):
    assert not cuda.attribute(cuda.allocate(SIZE), "managed")


@pytest.mark.parametrize(
    ("program", "options", "words"),
    [
        (export, {}, "set SPILLWAY_PLACEMENT=order"),
        (create_twice, {}, "has no effect on it"),
        (allocate_plain_memory, {"features": ""}, "can spill only to pinned"),
        (allocate_plain_memory, {"spill": "off"}, "SPILLWAY_SPILL is off"),
        (allocate_plain_memory, {"LD_LIBRARY_PATH": PROGRAMS / "sim-cuda11"}, "cuFuncGetParamInfo"),
        (create_twice, {"pool": "mapped"}, "falls back to SPILLWAY_POOL=adaptive"),
    ],
)
def test_what_it_cannot_do_is_said_once(program, options, words, tmp_path):
    assert (
        sum(words in line for line in warnings_in(play(program, tmp_path, **USE, **options))) == 1
    )


def launch_on_a_roomy_device(cuda):
    use = user_of(cuda, cuda.allocate(SIZE), "plain")
    for _ in range(100):
        use()
    assert cuda.figure("cuFuncGetParamInfo") == 0


@pytest.mark.parametrize("placement", ["order", "auto", "use"])
def test_on_a_roomy_device_no_launch_is_looked_at(placement, tmp_path):
    assert play(launch_on_a_roomy_device, tmp_path, placement=placement).stderr == ""
    assert "host_share_estimate" not in exit_report(tmp_path)["devices"][0]


def use_the_newest_three_times_as_much(cuda):
    blocks = outgrow(cuda)
    oldest, newest = (user_of(cuda, blocks[at], "plain") for at in (0, -1))
    for _ in range(500):
        for use in oldest, newest, newest, newest:
            use()
    for block in blocks:
        cuda.free(block)


def test_under_order_the_cost_is_estimated(tmp_path):
    options = {"mib": 72, "placement": "order", "stacks": 4, "report": "r.json"}
    done = play(use_the_newest_three_times_as_much, tmp_path, **options)
    assert "--placement use" not in done.stderr  # Nothing shows that it would beat the default.
    report = exit_report(tmp_path)
    assert [site.get("host_share_estimate") for site in report["sites"]] == [
        pytest.approx(0.75, 0.01)
    ]
    shown = " ".join(spillway(tmp_path, "show", "r.json").stdout.split())
    # On a slow machine, the last steps may still include the uploads.
    assert re.search(
        r"estimated 7[45]% of the bytes that device 0 accessed were in host memory. 7[45]", shown
    )
    assert "If only the least used memory were on the host, it would be about 0%." in shown


def use_two_devices_at_different_paces(cuda):
    cold, *_, hot = outgrow(cuda)
    uses = [user_of(cuda, block, "plain") for block in (cold, hot, hot, hot)]
    other = cuda.use_device(1)
    use_other = user_of(cuda, outgrow(cuda)[0], "plain")
    for _ in range(300):
        cuda.call("cuCtxSetCurrent", other)
        for _ in range(20):
            use_other()
        cuda.call("cuCtxSetCurrent", cuda.primary)
        for use in uses:
            use()


def test_each_device_has_an_estimate_of_its_own(tmp_path):
    play(use_two_devices_at_different_paces, tmp_path, mib=72, devices=2, placement="order")
    shares = [device["host_share_estimate"] for device in exit_report(tmp_path)["devices"]]
    assert shares == [pytest.approx(0.75, 0.02), pytest.approx(0, abs=0.01)]


def resident_bytes():
    with open("/proc/self/statm") as figures:
        return int(figures.read().split()[1]) * mmap.PAGESIZE


def come_and_go(cuda):
    stream = cuda.new_stream()
    blocks = collections.deque(cuda.make("cuMemAllocAsync", 2 * MiB, stream) for _ in range(1500))
    before = resident_bytes()
    for _ in range(200_000):
        cuda.call("cuMemFreeAsync", blocks.popleft(), stream)
        blocks.append(cuda.make("cuMemAllocAsync", 2 * MiB, stream))
    assert resident_bytes() - before < 6 * MiB


def test_the_log_of_uses_stays_small_in_a_program_that_allocates_only_in_streams(tmp_path):
    play(come_and_go, tmp_path, mib=4096, LD_LIBRARY_PATH=PROGRAMS / "sim-instant")
