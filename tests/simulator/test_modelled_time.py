"""With SIMCUDA_TIMING, kernels and moves take the times that tests/sim/README.md gives."""

import contextlib
import json
import math
import time
from ctypes import c_double, c_size_t, c_uint64

import pytest

from controls import CONTROLLED
from driver import NOT_READY
from harness import MiB, play

HOST = -1
PREFER, ACCESSED_BY = 3, 5
GRANULE, SIZE, DEVICE = 2 * MiB, 16 * MiB, 64 * MiB
TIMED = {"mib": DEVICE // MiB, "SIMCUDA_TIMING": "rtx4090"}

# The seconds that SIZE bytes take on an RTX 4090.
ON_DEVICE, IN_PLACE, COPY, FAULT = 2 * SIZE / 920e9, SIZE / 24e9, SIZE / 20e9, SIZE / 10e9
NEW_PAGES = SIZE // GRANULE * 10e-6


def clock(cuda):
    read = cuda.simulator("simcuda_clock")
    read.restype = c_double
    return read()


def run_kernel(cuda, *blocks):
    words = [word for block in blocks for word in (block, SIZE)]
    cuda.simulator("simcuda_run_kernel")((c_uint64 * len(words))(*words), c_size_t(len(blocks)))


def spend(cuda, seconds):
    cuda.simulator("simcuda_spend_host_time")(c_double(seconds))


@contextlib.contextmanager
def takes(cuda, seconds):
    start = clock(cuda)
    yield
    assert math.isclose(clock(cuda) - start, seconds), f"{clock(cuda) - start}, not {seconds}"


def start_move(cuda, block, where):
    """Returns an event that is recorded behind the move, which has a stream of its own."""
    stream, event = cuda.new_stream(), cuda.make("cuEventCreate", 0)
    cuda.call("cuMemAdvise", block, SIZE, PREFER, where)
    cuda.call("cuMemPrefetchAsync", block, SIZE, where, stream)
    cuda.call("cuEventRecord", event, stream)
    return event


def managed_on(cuda, where):
    block = cuda.make("cuMemAllocManaged", SIZE, 1)
    cuda.call("cuMemAdvise", block, SIZE, ACCESSED_BY, 0)
    with takes(cuda, NEW_PAGES):
        cuda.call("cuEventSynchronize", start_move(cuda, block, where))
    return block


def a_kernel_takes_its_bytes_at_the_rate_of_their_place(cuda):
    plain, pinned = cuda.allocate(SIZE), cuda.make("cuMemHostAlloc", SIZE, 0)
    blocks = plain, managed_on(cuda, 0), pinned, managed_on(cuda, HOST)
    with takes(cuda, 2 * ON_DEVICE + 2 * IN_PLACE):
        run_kernel(cuda, *blocks)


def moves_take_turns_and_their_events_wait_for_the_clock(cuda):
    blocks = managed_on(cuda, 0), managed_on(cuda, HOST)
    with takes(cuda, 2 * COPY):
        first, second = start_move(cuda, blocks[0], HOST), start_move(cuda, blocks[1], 0)
        spend(cuda, 0.99 * COPY)
        assert [cuda.result("cuEventQuery", first) for _ in range(3)] == [NOT_READY] * 3
        spend(cuda, 0.02 * COPY)
        assert [cuda.result("cuEventQuery", each) for each in (first, second)] == [0, NOT_READY]
        cuda.call("cuEventSynchronize", second)
    cuda.call("cuEventQuery", second)


def only_a_kernel_that_needs_the_link_waits_for_moves(cuda):
    plain, on_host, moving = cuda.allocate(SIZE), managed_on(cuda, HOST), managed_on(cuda, HOST)
    with takes(cuda, COPY + ON_DEVICE):
        start_move(cuda, moving, 0)
        with takes(cuda, ON_DEVICE):
            run_kernel(cuda, plain)
        run_kernel(cuda, moving)
    with takes(cuda, COPY + IN_PLACE):
        start_move(cuda, moving, HOST)
        run_kernel(cuda, on_host)


@pytest.mark.parametrize(
    "program",
    [
        a_kernel_takes_its_bytes_at_the_rate_of_their_place,
        moves_take_turns_and_their_events_wait_for_the_clock,
        only_a_kernel_that_needs_the_link_waits_for_moves,
    ],
)
def test_the_model(program, tmp_path):
    play(program, tmp_path, preload=False, **TIMED)


def use_more_than_the_device(cuda):
    *fitting, last = (cuda.allocate(SIZE) for _ in range(DEVICE // SIZE + 1))
    with takes(cuda, len(fitting) * (NEW_PAGES + ON_DEVICE)):
        run_kernel(cuda, *fitting)
    with takes(cuda, COPY + NEW_PAGES + ON_DEVICE):
        run_kernel(cuda, last)
    with takes(cuda, COPY + FAULT + ON_DEVICE):
        run_kernel(cuda, fitting[0])


def test_plain_managed_memory_stalls_for_each_eviction_and_fault(tmp_path):
    play(use_more_than_the_device, tmp_path, preload=False, features="all-managed", **TIMED)


def take_a_step(cuda):
    blocks = cuda.allocate(SIZE), cuda.make("cuMemHostAlloc", SIZE, 0)
    spend(cuda, 3600)
    run_kernel(cuda, *blocks, blocks[0])
    cuda.simulator("simcuda_end_step")()


@pytest.mark.parametrize(("card", "device", "in_place"), [("h100", 3000, 44), ("gh200", 3330, 340)])
def test_the_log_has_each_steps_scaled_times(card, device, in_place, tmp_path):
    variables = {"FACTOR": 3, "SCALE": 50, "NO_SLEEP": 1, "LOG": "log", "LOG_GRANULES": 1}
    options = {f"SIMCUDA_TIMING_{name}": value for name, value in variables.items()}
    play(take_a_step, tmp_path, preload=False, SIMCUDA_TIMING=card, **options)
    step = json.loads((tmp_path / "log").read_text())
    on_device, on_host = 3 * 50 * SIZE / device / 1e9, 50 * SIZE / in_place / 1e9
    assert sorted(step.pop("used_by_granule").values()) == [GRANULE] * 8 + [2 * GRANULE] * 8
    times = {"seconds": 3600 + 2 * on_device + on_host, "host_seconds": 3600}
    times |= {"seconds_if_on_device": 3 * on_device, "seconds_if_on_host": 3 * on_host}
    sizes = {"used": 3 * SIZE, "used_on_host": SIZE, "moved": 0, "peak": SIZE}
    assert step == pytest.approx(times | sizes, rel=1e-9)


def spend_real_time(cuda):
    start = time.monotonic()
    spend(cuda, 0.0505)
    assert time.monotonic() - start >= 0.05


def test_without_the_controlled_library_the_process_sleeps(tmp_path):
    play(spend_real_time, tmp_path, preload=False, **TIMED)


def leave_a_cache_unused(cuda):
    cuda.free(cuda.allocate(SIZE))
    assert cuda.figure("used") >= SIZE
    spend(cuda, 60)
    assert cuda.figure("used") == 0


def test_the_controlled_librarys_threads_follow_the_modelled_clock(tmp_path):
    play(leave_a_cache_unused, tmp_path, timeout=30, **TIMED | CONTROLLED)


def take_no_time(cuda):
    with takes(cuda, 0):
        take_a_step(cuda)


def test_no_time_passes_unless_a_card_is_named(tmp_path):
    play(take_no_time, tmp_path, preload=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [("SIMCUDA_TIMING", "4090"), ("SIMCUDA_TIMING_SCALE", "0"), ("SIMCUDA_TIMING_FACTOR", "2x")],
)
def test_a_bad_variable_ends_the_process_with_a_line(name, value, tmp_path):
    done = play(take_no_time, tmp_path, status=1, preload=False, **TIMED | {name: value})
    assert done.stderr.startswith(f"simulator: {name} must be ") and f"'{value}'" in done.stderr
