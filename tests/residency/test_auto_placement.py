"""SPILLWAY_PLACEMENT=auto, which is the default, and the trials of guessed moves."""

import sys
from ctypes import byref

import pytest

from callers import COMMUNICATION, Caller
from controls import CONTROLLED, pass_time
from driver import NOT_SUPPORTED, RELAXED, IpcHandle, device_report
from harness import MiB, exit_report, play, spillway, warnings_in
from test_placement import SIZE, on_host, outgrow, user_of

# With a headroom that the user has set, all memory is plain until the first spill.
AUTO = {"mib": 72, "headroom": "2M"}


def is_movable(cuda, block):
    return bool(cuda.attribute(block, "managed"))


def spill_once(cuda):
    for block in outgrow(cuda):
        cuda.free(block)
    pass_time(10)  # The cache goes back.


def allocate_around_a_spill(cuda, expected):
    before = cuda.allocate(SIZE)
    assert not is_movable(cuda, before)
    cuda.free(before)
    spill_once(cuda)
    after = cuda.allocate(SIZE)
    assert is_movable(cuda, after) == expected and on_host(cuda, after) == 0
    assert not is_movable(cuda, cuda.allocate(MiB))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"pool": "off"}, True),
        ({"pool": "exclusive"}, True),
        ({"placement": "order"}, False),
        ({"spill": "pinned"}, False),
        ({"mode": "dedicated"}, False),
    ],
    ids=str,
)
def test_large_blocks_are_movable_only_after_the_first_spill(options, expected, tmp_path):
    play(allocate_around_a_spill, tmp_path, expected, **AUTO, **options, **CONTROLLED)


def export_after_a_spill(cuda):
    spill_once(cuda)
    cuda.free(cuda.allocate(SIZE))  # A movable segment is cached now.
    nccl = Caller(cuda, COMMUNICATION[0])
    assert nccl.result("cuMemAlloc_v2", SIZE) == 0 and not is_movable(cuda, nccl.answer.value)
    movable = cuda.allocate(SIZE)
    assert cuda.result("cuIpcGetMemHandle", byref(IpcHandle()), movable) == NOT_SUPPORTED
    cuda.export(cuda.allocate(SIZE))


def test_what_is_likely_to_be_exported_stays_plain(tmp_path):
    done = play(export_after_a_spill, tmp_path, **AUTO, **CONTROLLED)
    assert "SPILLWAY_PLACEMENT=order to get ordinary device memory" in warnings_in(done)[-1]


def run_steps(count, use, seconds):
    """`seconds()` is how long a step takes, which is all that Spillway can see of its speed."""
    total = 0
    for _ in range(count):
        use()
        total += (taken := seconds())
        pass_time(taken)
    return total


def guess_that_the_newest_is_hot(cuda, is_right):
    """If the guess is wrong, the kernel really uses the oldest four blocks."""
    spill_once(cuda)
    blocks = outgrow(cuda, is_uploaded=False)
    used = blocks[-1:] if is_right else blocks[:-2]
    at_first = [on_host(cuda, block) for block in blocks]

    def seconds():
        return 0.1 * (1 + 19 * sum(on_host(cuda, block) for block in used) / (len(used) * SIZE))

    steps = 100 if is_right else 600
    total = run_steps(steps, user_of(cuda, blocks[-1], "plain"), seconds)
    swaps = device_report()["swaps"]
    if is_right:
        assert on_host(cuda, blocks[-1]) == 0
        assert swaps["pace_after"] == pytest.approx(20 * swaps["pace_before"], rel=0.01)
    else:
        assert [on_host(cuda, block) for block in blocks] == at_first
        assert swaps["trials_undone"] > 0 and total < steps * 0.1 / 0.9


@pytest.mark.parametrize("placement", ["auto", "use"])
@pytest.mark.parametrize(
    ("is_right", "words"),
    [
        (True, "before Spillway moved the least used memory to the host, and 10 afterwards"),
        (False, "undid"),
    ],
)
def test_a_guess_is_kept_only_if_the_pace_holds(is_right, words, placement, tmp_path):
    options = AUTO | CONTROLLED | {"placement": placement, "report": "r.json", "headroom": 0}
    options["device_limit"] = "64M"
    done = play(guess_that_the_newest_is_hot, tmp_path, is_right, **options)
    shown = " ".join(spillway(tmp_path, "show", "r.json").stdout.split())
    assert words in shown and "estimated" not in shown + done.stderr
    assert "host_share_estimate" not in exit_report(tmp_path)["devices"][0]


def launch_a_graph_from_before_the_spill(cuda):
    graph = user_of(cuda, cuda.allocate(SIZE), "graph")
    use = user_of(cuda, outgrow(cuda)[-1], "plain")
    run_steps(100, use, lambda: 0.05)
    assert "host_share_estimate" in device_report()
    run_steps(10, lambda: (graph(), use()), lambda: 0.05)
    assert "host_share_estimate" not in device_report()


def test_a_graph_whose_kernels_were_never_read_makes_the_heat_a_guess(tmp_path):
    play(launch_a_graph_from_before_the_spill, tmp_path, **AUTO, **CONTROLLED)


def use_a_plain_and_a_spilled_block(cuda):
    blocks = outgrow(cuda)
    users = [user_of(cuda, block, "plain") for block in (blocks[0], *[blocks[-1]] * 3)]
    run_steps(100, lambda: [use() for use in users], lambda: 0.05)


def test_use_is_advised_where_only_plain_memory_is_cold(tmp_path):
    options = AUTO | CONTROLLED | {"report": "r.json", "headroom": "8M"}
    line = warnings_in(play(use_a_plain_and_a_spilled_block, tmp_path, **options))[-1]
    assert "an estimated 75% of the bytes" in line and line.endswith("about 0%")
    shown = " ".join(spillway(tmp_path, "show", "r.json").stdout.split())
    assert "With `spillway run --placement use` it would be about 0%." in shown


def use_the_end_of_a_spilled_async_block(cuda):
    """Its start lies on the device, and is the only movable memory there."""
    block = cuda.make("cuMemAllocAsync", 6 * SIZE, None)
    last = block + 5 * SIZE
    assert on_host(cuda, last) == SIZE
    run_steps(100, user_of(cuda, last, "set"), lambda: 0.05)
    assert on_host(cuda, last) == 0


def test_a_spilled_async_block_is_placed_by_use(tmp_path):
    play(use_the_end_of_a_spilled_async_block, tmp_path, **AUTO, **CONTROLLED)


def use_two_devices(cuda):
    """Only the first has spilled."""
    spill_once(cuda)
    blocks = outgrow(cuda)
    use = user_of(cuda, blocks[-1], "plain")
    cuda.use_device(1)
    assert not is_movable(cuda, cuda.allocate(SIZE))
    cuda.call("cuCtxSetCurrent", cuda.primary)
    run_steps(100, use, lambda: 0.05)
    assert on_host(cuda, blocks[-1]) == 0


def test_each_device_turns_to_use_by_itself(tmp_path):
    done = play(use_two_devices, tmp_path, devices=2, **AUTO, **CONTROLLED)
    assert "--placement use" not in done.stderr


def replay_a_graph(cuda):
    spill_once(cuda)
    blocks = outgrow(cuda)
    use = user_of(cuda, blocks[-1], "graph")
    run_steps(100, use, lambda: 0.05)
    assert on_host(cuda, blocks[-1]) == 0
    with cuda.capturing(cuda.new_stream(), RELAXED):
        pass_time(1)


def test_a_graphs_memory_comes_to_the_device(tmp_path):
    play(replay_a_graph, tmp_path, **AUTO, **CONTROLLED)


def exit_while_it_moves(cuda):
    for block in outgrow(cuda):
        cuda.free(block)
    cuda.free(cuda.allocate(4 * SIZE))  # The cached plain segments go back to make room for this.
    use = user_of(cuda, outgrow(cuda)[-1], "plain")
    before = cuda.figure("cuMemPrefetchAsync")
    cuda.simulator("simcuda_delay")(b"cuMemPrefetchAsync", 300)
    while cuda.figure("cuMemPrefetchAsync") == before:
        use()
    sys.exit(7)


def test_an_exit_in_the_middle_of_a_move_keeps_its_status_and_report(tmp_path):
    play(exit_while_it_moves, tmp_path, status=7, **AUTO)
    assert exit_report(tmp_path)["devices"][0]["bytes_spilled"] > 0


def swap_near_the_spill_limit(cuda):
    spill_once(cuda)
    blocks = outgrow(cuda)
    run_steps(100, user_of(cuda, blocks[-1], "plain"), lambda: 0.05)
    assert cuda.try_allocate(SIZE) == 0


def test_swaps_leave_host_memory_for_a_later_spill(tmp_path):
    play(swap_near_the_spill_limit, tmp_path, spill_limit="44M", **AUTO, **CONTROLLED)


def recall_what_a_module_has_evicted(cuda):
    blocks = [cuda.allocate(8 * MiB) for _ in range(32)]
    cuda.make("cuModuleLoadData", b"image")
    assert on_host(cuda, blocks[0], 8 * MiB) > 0
    for block in [cuda.allocate(SIZE), *blocks[16:]]:
        cuda.free(block)
    pass_time(4)
    assert on_host(cuda, blocks[0], 8 * MiB) == 0


def test_under_use_a_page_that_the_driver_has_evicted_comes_back(tmp_path):
    options = {"mib": 256, "placement": "use", "pool": "off"}
    play(recall_what_a_module_has_evicted, tmp_path, **options, **CONTROLLED)
