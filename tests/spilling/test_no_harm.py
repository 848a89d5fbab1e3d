"""With default settings, Spillway changes the outcome only of a request that would have failed."""

import json
import os
import random
from ctypes import byref, c_uint64
from pathlib import Path

import pytest

from callers import CUPY, PYTORCH, Caller
from controls import CONTROLLED
from driver import NOT_SUPPORTED, OUT_OF_MEMORY, RELAXED, IpcHandle, device_report
from harness import TIERS, MiB, exit_report, play, reasons_in, warnings_in

SEEDS = range(int(os.environ.get("NO_HARM_SEEDS", 3)))
STRANDED = "SPILLWAY_POOL=off would have avoided"
UNPOOLED = {
    "PyTorch": (PYTORCH, {}),
    "CuPy": (CUPY, {}),
    "pool off": ("libother.so", {"pool": "off"}),
}


def write_a_program(cuda, seed):
    """Runs alone. It keeps filling the device to its last granule, and records what succeeds."""
    generator, steps, live = random.Random(seed), [], {}
    largest = generator.choice([MiB, 3 * MiB, 40 * MiB])

    def succeeds(size):
        pointer = c_uint64()
        if cuda.result("cuMemAlloc_v2", byref(pointer), size) != 0:
            return False
        live[len(steps)] = pointer.value
        steps.append(["allocate", size])
        return True

    for _ in range(6):
        refusals = 0
        while refusals < 8 or cuda.free_bytes() > 0:
            most = generator.choice([5000, MiB, MiB, largest, largest, cuda.free_bytes() // 4 + 1])
            refusals += not succeeds(generator.randint(1, most))
            if generator.random() < 0.01 and cuda.free_bytes() > 0:
                cuda.make("cuModuleLoadData", b"image")
                steps.append(["load", 0])
        for step in generator.sample(sorted(live), generator.choice([1, 3, len(live) // 3])):
            cuda.free(live.pop(step))
            steps.append(["free", step])
    Path("program.txt").write_text(json.dumps(steps))


def run_that_program(cuda, name):
    """It never asks twice, so even a first refusal fails it. Prints the modules that don't load."""
    caller, live = Caller(cuda, name), {}

    def check(step):
        for end in live[step]:
            assert cuda.read(end, 1) == bytes([step % 251])

    for step, (action, argument) in enumerate(json.loads(Path("program.txt").read_text())):
        if action == "allocate":
            assert caller.result("cuMemAlloc_v2", argument) == 0, step
            live[step] = caller.answer.value, caller.answer.value + argument - 1
            for end in live[step]:
                cuda.write(end, bytes([step % 251]))
        elif action == "free":
            check(argument)
            cuda.free(live.pop(argument)[0])
        elif cuda.result("cuModuleLoadData", byref(c_uint64()), b"image") != 0:
            print(step)
    for step in live:
        check(step)


def compare(folder, seed, name, **options):
    mib = [64, 256, 700][seed % 3]
    play(write_a_program, folder, seed, mib=mib, preload=False)
    return play(run_that_program, folder, name, mib=mib, **options)


def assert_unharmed(done, folder):
    assert (done.stdout, done.stderr) == ("", "") and reasons_in(folder) == ["exit"]
    (device,) = exit_report(folder)["devices"]
    assert device["bytes_spilled_peak"] == device["refusals"] == 0
    assert device["pools"]["spill"]["pages_peak"] == 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("caller", UNPOOLED)
def test_what_succeeds_alone_succeeds_unpooled(caller, tier, seed, tmp_path):
    name, options = UNPOOLED[caller]
    seed += 1000 * (3 * list(UNPOOLED).index(caller) + TIERS.index(tier))
    assert_unharmed(compare(tmp_path, seed, name, spill=tier, **options), tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("tier", TIERS)
def test_pooled_it_does_too_or_is_told_of_stranded_space(tier, seed, tmp_path):
    done = compare(tmp_path, seed + 1000 * TIERS.index(tier), "libother.so", spill=tier)
    if not done.stderr:
        return assert_unharmed(done, tmp_path)
    assert done.stderr.count(STRANDED) == len(warnings_in(done))
    assert bool(done.stdout) == ("cuModuleLoadData ran out" in done.stderr)


def take_equal_blocks(cuda, name, count, size):
    caller = Caller(cuda, name)
    assert cuda.free_bytes() == cuda.figure("free")
    assert [caller.result("cuMemAlloc_v2", size) for _ in range(count)] == [0] * count
    assert cuda.free_bytes() == 256 * MiB - count * size


@pytest.mark.parametrize(("count", "mib"), [(1, 254), (127, 2), (1, 256), (128, 2), (256, 1)])
@pytest.mark.parametrize("name", ["libother.so", PYTORCH])
@pytest.mark.parametrize("tier", TIERS)
def test_a_job_that_just_fits_is_neither_refused_nor_spilled(tier, name, count, mib, tmp_path):
    done = play(take_equal_blocks, tmp_path, name, count, mib * MiB, mib=256, spill=tier)
    assert_unharmed(done, tmp_path)


def test_a_job_that_does_not_fit_is_not_told_of_stranded_space(tmp_path):
    (line,) = warnings_in(play(spill_in_small_requests, tmp_path, "libother.so", MiB, mib=256))
    assert "spills to" in line and "stranded" not in line


def spill_in_small_requests(cuda, name, size):
    caller = Caller(cuda, name)
    for _ in range(300 * MiB // size):
        caller.refusals_of(size)
    cuda.make("cuModuleLoadData", b"image")


@pytest.mark.parametrize("size", [100_000, 700_000, 2 * MiB])
@pytest.mark.parametrize("name", ["libother.so", CUPY])
@pytest.mark.parametrize("tier", ["sam", "managed"])
def test_a_module_loads_after_a_program_has_spilled_in_small_requests(tier, name, size, tmp_path):
    (line,) = warnings_in(play(spill_in_small_requests, tmp_path, name, size, mib=256, spill=tier))
    assert "spills to" in line


def use_the_headroom(cuda, exports_first):
    first = cuda.allocate(240 * MiB)
    if exports_first:
        cuda.export(first)
    cuda.make("cuMemAllocAsync", 12 * MiB, None)
    flag = cuda.block_stream(None)  # Any wait for the program's work would hang.
    last = [cuda.allocate(2 * MiB) for _ in range(2)]
    flag.value = 1
    cuda.call("cuCtxSynchronize")
    assert cuda.figure("migrated") == (0 if exports_first else 4 * MiB)
    result = cuda.result("cuIpcGetMemHandle", byref(IpcHandle()), last[-1])
    assert result == (0 if exports_first else NOT_SUPPORTED)


@pytest.mark.parametrize("features", ["sam,managed", "sam,managed,coherent,numa"])
def test_small_requests_in_the_headroom_are_movable_and_prefetched_with_no_wait(features, tmp_path):
    done = play(use_the_headroom, tmp_path, False, mib=256, features=features, timeout=30)
    assert "SPILLWAY_HEADROOM=0" in done.stderr and reasons_in(tmp_path) == ["exit"]


def test_a_process_that_exports_memory_gets_plain_memory_there(tmp_path):
    assert_unharmed(play(use_the_headroom, tmp_path, True, mib=256, timeout=30), tmp_path)


def ask_what_is_free(cuda):
    assert cuda.free_bytes() == 1024 * MiB
    spilled = cuda.allocate(1100 * MiB)
    assert cuda.free_bytes() == 0
    assert cuda.figure("migrated") == 972 * MiB  # The headroom is a twentieth of the device.
    cuda.free(spilled)
    assert cuda.free_bytes() == 1024 * MiB


def test_the_headroom_is_hidden_only_while_something_is_spilled(tmp_path):
    play(ask_what_is_free, tmp_path)


def spill_twice(cuda):
    pytorch = Caller(cuda, PYTORCH)
    for _ in range(2):
        assert pytorch.refusals_of(2000 * MiB) == 1
        cuda.free(pytorch.answer.value)
    assert pytorch.refusals_of(1000 * MiB) == 0 and pytorch.refusals_of(30 * MiB) == 1


def test_refusals_start_again_once_the_spilled_bytes_have_gone(tmp_path):
    play(spill_twice, tmp_path)


def ask_inside_the_headroom(cuda):
    pytorch = Caller(cuda, PYTORCH)
    held = cuda.allocate(100 * MiB)
    cuda.allocate(1000 * MiB)
    cuda.free(held)
    assert device_report()["bytes_spilled"] == 28 * MiB
    assert pytorch.refusals_of(20 * MiB) == 0  # All of it would fit the device.
    assert pytorch.refusals_of(20 * MiB) == 1


def test_only_a_refusal_that_the_driver_would_make_is_passed_on(tmp_path):
    play(ask_inside_the_headroom, tmp_path, **CONTROLLED)


def give_up(cuda, name, then):
    caller = Caller(cuda, name)
    for _ in range(2):
        assert caller.result("cuMemAlloc_v2", 2000 * MiB) == OUT_OF_MEMORY
        if then == "another request":
            assert caller.result("cuMemAlloc_v2", 1000) == 0
        elif then == "a query":
            assert caller.result("cuMemGetInfo_v2", 0) == 0
        else:
            return os._exit(0) if then == "_exit" else None
    os.write(2, b"the end\n")


@pytest.mark.parametrize(
    ("name", "then"),
    [(CUPY, "another request"), (CUPY, "exit"), (CUPY, "_exit"), (PYTORCH, "a query")],
)
def test_a_refusal_that_no_retry_follows_is_explained_once(name, then, tmp_path):
    first, *others = play(give_up, tmp_path, name, then, report="off").stderr.splitlines()
    assert "refused a request for 2.0 GiB" in first and "SPILLWAY_REFUSE_FIRST=off" in first
    assert others == ([] if "exit" in then else ["the end"])


def retry_from_the_cache(cuda):
    cached = cuda.allocate(600 * MiB)
    assert cuda.try_allocate(600 * MiB) == OUT_OF_MEMORY
    cuda.free(cached)
    cuda.allocate(600 * MiB)


def test_a_retry_that_the_cache_serves_counts_as_one(tmp_path):
    assert play(retry_from_the_cache, tmp_path, refuse_first="on").stderr == ""


def retry_during_a_capture(cuda):
    pytorch = Caller(cuda, PYTORCH)
    assert pytorch.result("cuMemAlloc_v2", 2000 * MiB) == OUT_OF_MEMORY
    with cuda.capturing(cuda.new_stream(), RELAXED):
        assert pytorch.refusals_of(2000 * MiB) == 0


def test_so_does_one_that_meets_a_capture(tmp_path):
    (line,) = warnings_in(play(retry_during_a_capture, tmp_path))
    assert "spills to" in line


def fill_during_a_capture(cuda):
    cuda.allocate(252 * MiB)
    with cuda.capturing(cuda.new_stream(), RELAXED):
        for _ in range(2):
            cuda.allocate(2 * MiB)


def test_a_capture_survives_requests_in_the_headroom(tmp_path):
    assert_unharmed(play(fill_during_a_capture, tmp_path, mib=256), tmp_path)
