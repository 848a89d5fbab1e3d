"""Sharing a device: with calls that no pool serves, callers' own caches, and other processes."""

import ctypes
import platform
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64
from pathlib import Path

import pytest

from callers import COMMUNICATION, CUPY, PYTORCH, Caller
from driver import GLOBAL, OUT_OF_MEMORY, RELAXED, ArrayShape, device_report
from harness import MiB, exit_report, play, reasons_in, reports, warnings_in


def unpooled_calls(cuda, module=None):
    """Each takes one granule."""
    answer = byref(c_uint64())
    return {
        "cuModuleLoadData": (answer, b"image"),
        "cuModuleGetFunction": (answer, module, b"kernel"),
        "cuLibraryLoadData": (answer, b"image", None, None, 0, None, None, 0),
        "cuLaunchKernel": (),
        "cuLaunchKernelEx_ptsz": (),
        "cuGraphUpload": (),
        "cuCtxSetLimit": (),
        "cuMemAllocAsync": (answer, 2 * MiB, None),
        "cuMemCreate": (answer, *cuda.physical_memory(2 * MiB)),
        "cuArray3DCreate_v2": (answer, byref(ArrayShape(1024, 512, 0, 0x20, 1, 0))),
    }


def fill_the_cache(cuda, device=0):
    cuda.free(cuda.allocate(cuda.figure("free", device)))
    assert cuda.figure("free", device) == 0


def call_beside_a_full_cache(cuda):
    for name, arguments in unpooled_calls(cuda, cuda.make("cuModuleLoadData", b"image")).items():
        fill_the_cache(cuda)
        cuda.call(name, *arguments)
    fill_the_cache(cuda)
    cuda.in_thread(lambda: cuda.allocate(10 * MiB))
    for name, arguments in [("cuCtxCreate_v2", (0, 0)), ("cuDevicePrimaryCtxRetain", (0,))]:
        cuda.free(cuda.allocate(10 * MiB))
        cuda.fail(name, OUT_OF_MEMORY)
        cuda.make(name, *arguments)


def test_idle_pages_go_back_for_any_call_that_runs_out(tmp_path):
    assert play(call_beside_a_full_cache, tmp_path, mib=64, headroom=0).stderr == ""


def load_during_a_capture(cuda):
    fill_the_cache(cuda)
    with cuda.capturing(cuda.new_stream(), GLOBAL):
        cuda.call("cuLaunchKernel")


def load_beside_a_busy_device(cuda):
    cuda.use_device(1)
    fill_the_cache(cuda, 1)
    cuda.block_stream(cuda.new_stream())
    cuda.use_device(0)
    fill_the_cache(cuda)
    cuda.call("cuLaunchKernel")


@pytest.mark.parametrize("program", [load_during_a_capture, load_beside_a_busy_device])
def test_making_room_disturbs_nothing_else(program, tmp_path):
    play(program, tmp_path, mib=64, headroom=0, devices=2, timeout=30)


def call_on_a_full_device(cuda):
    calls = unpooled_calls(cuda, cuda.make("cuModuleLoadData", b"image"))
    cuda.allocate(62 * MiB)
    unsized = {name: calls[name] for name in calls if not re.match("cuMem|cuArray|cuMip", name)}
    for name, arguments in [*unsized.items()] * 2:
        assert cuda.result(name, *arguments) == OUT_OF_MEMORY
    assert cuda.figure("cuLaunchKernel") == 2
    print(*unsized)


def test_a_call_that_cannot_spill_says_so_once(tmp_path):
    done = play(call_on_a_full_device, tmp_path, mib=64, headroom=0)
    lines = warnings_in(done)
    assert [line.split()[1] for line in lines] == done.stdout.split()
    assert all("can't spill" in line and "SPILLWAY_HEADROOM" in line for line in lines)


def outgrow_the_device(cuda, name, expected):
    cuda.free(cuda.allocate(1000))  # The library is loaded after CUDA has started.
    caller = Caller(cuda, name)
    assert caller.refusals_of(980 * MiB) == 0
    refusals = [caller.refusals_of(size * MiB) for size in (100, 20, 20, 20, 20, 20)]
    assert refusals == [expected, 0, 0, 0, expected, 0]


@pytest.mark.parametrize(
    ("name", "options", "refusals"),
    [
        (PYTORCH, {}, 1),
        (CUPY, {}, 2),
        ("libother.so", {}, 0),
        ("libother.so", {"refuse_first": "on"}, 1),
        (CUPY, {"refuse_first": "on"}, 2),
        (PYTORCH, {"refuse_first": "off"}, 0),
        (PYTORCH, {"PYTORCH_NO_CUDA_MEMORY_CACHING": 1}, 0),
    ],
)
def test_a_caller_with_a_cache_is_refused_before_it_spills(name, options, refusals, tmp_path):
    (line,) = warnings_in(play(outgrow_the_device, tmp_path, name, refusals, **options))
    assert "spills to" in line
    assert reasons_in(tmp_path) == ["exit", "spill"]


def empty_the_cache(cuda):
    pytorch = Caller(cuda, PYTORCH)
    cached = []
    for size in 2 * MiB, 2 * MiB, 20 * MiB, 900 * MiB:
        assert pytorch.refusals_of(size) == 0
        cached.append(pytorch.answer.value)
    assert pytorch.result("cuMemAlloc_v2", 500 * MiB) == OUT_OF_MEMORY
    for pointer in cached[1:]:
        cuda.free(pointer)
    assert cuda.figure("used") == 2 * MiB
    assert pytorch.refusals_of(500 * MiB) == 0

    # Others in the process keep their pools, and are not refused.
    for _ in range(10):
        cuda.free(cuda.allocate(1000))
    assert cuda.figure("cuMemAlloc_v2") == 7 and device_report()["bytes_spilled_peak"] == 0
    cuda.allocate(600 * MiB)


def test_what_such_a_caller_frees_goes_back_at_once(tmp_path):
    play(empty_the_cache, tmp_path)


def ask_from_two_threads(cuda):
    pytorch = Caller(cuda, PYTORCH)
    assert pytorch.result("cuMemAlloc_v2", 1100 * MiB) == OUT_OF_MEMORY
    assert cuda.in_thread(lambda: pytorch.result("cuMemAlloc_v2", 1100 * MiB)) == OUT_OF_MEMORY
    assert pytorch.result("cuMemAlloc_v2", 1102 * MiB) == OUT_OF_MEMORY
    cuda.use_device(1)
    assert pytorch.refusals_of(1102 * MiB) == 1


def ask_during_a_capture(cuda):
    with cuda.capturing(cuda.new_stream(), RELAXED):
        assert Caller(cuda, PYTORCH).refusals_of(1100 * MiB) == 0


@pytest.mark.parametrize("program", [ask_from_two_threads, ask_during_a_capture])
def test_a_retry_is_the_same_request_and_a_capture_gets_none(program, tmp_path):
    play(program, tmp_path, devices=2)


def communicate_from_a_full_device(cuda, name):
    library = Caller(cuda, name)
    cuda.allocate(2000 * MiB)
    cuda.allocate(100)  # A spilled page now has room for small blocks.
    for size in 100, 40 * MiB, 900 * MiB:  # Movable memory makes way for the last.
        assert library.refusals_of(size) == 0
        assert cuda.attribute(library.answer.value, "managed") == 0
        assert not cuda.export(library.answer.value).startswith(b"Spillway")
    assert library.result("cuMemAlloc_v2", 100 * MiB) == OUT_OF_MEMORY


@pytest.mark.parametrize("name", COMMUNICATION)
def test_communication_buffers_take_the_headroom_and_never_spill(name, tmp_path):
    done = play(communicate_from_a_full_device, tmp_path, name)
    assert "the buffers of a communication library" in done.stderr


def start_modestly(cuda):
    cuda.free_bytes()
    assert cuda.figure("peak") == 0
    cuda.allocate(1000)
    assert cuda.figure("peak") == 2 * MiB
    cuda.allocate(3 * MiB)


def test_sixteen_processes_reserve_little_before_they_need_it(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda _: play(start_modestly, tmp_path, mib=80 * 1024), range(16)))
    held = [report["devices"][0]["bytes_reserved_peak"] for report in reports(tmp_path).values()]
    assert len(held) == 16 and max(held) <= 34 * MiB


def churn(cuda):
    for _ in range(10):
        cuda.free(cuda.allocate(1000))


@pytest.mark.parametrize(("pool", "driver_allocs"), [("", 10), ("adaptive", 1)])
def test_pooling_yields_to_compute_sanitizer_unless_told(pool, driver_allocs, tmp_path):
    done = play(churn, tmp_path, pool=pool, NV_SANITIZER_INJECTION_PORT_BASE=49152)
    assert ("pooling is off under compute-sanitizer" in done.stderr) == (pool == "")
    report = exit_report(tmp_path)
    assert report["settings"]["SPILLWAY_POOL"] == (pool or "off")
    assert report["devices"][0]["driver_allocs"] == driver_allocs


def ask_from_a_frame_that_cannot_be_unwound(cuda, name):
    """The library's unwind tables are made unreadable, so a walk of the stack crashes."""
    callers = {each: Caller(cuda, each) for each in [PYTORCH, "libother.so"]}
    cuda.free(cuda.allocate(2 * MiB))
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    parts = [fields for fields in maps if fields[-1].endswith(name)]
    after_the_code = parts[[fields[1] for fields in parts].index("r-xp") + 1]
    start, end = (int(address, 16) for address in after_the_code[0].split("-"))
    assert ctypes.CDLL(None).mprotect(c_uint64(start), c_uint64(end - start), 0) == 0
    assert callers[name].result("cuMemAlloc_v2", 2 * MiB) == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the tables share the code's pages")
@pytest.mark.parametrize(("name", "status"), [("libother.so", 0), (PYTORCH, -signal.SIGSEGV)])
def test_with_pytorch_loaded_another_librarys_warm_request_walks_no_stack(name, status, tmp_path):
    play(ask_from_a_frame_that_cannot_be_unwound, tmp_path, name, status=status)
