"""The library, built with ThreadSanitizer or with AddressSanitizer and UBSan, finds no fault."""

import ctypes
import functools
import re
import signal
import sys

import pytest

import test_allocator_habits
import test_async_frees
import test_capture
import test_dumps
import test_ipc
import test_native_memory
import test_placement
import test_reports
import test_sharing
from harness import LIBRARY, PROGRAMS, VARIANTS, play, run
from test_differential import SEED, SEEDS, assert_same_transcript, run_a_short_one

pytestmark = pytest.mark.sanitizers
ADDR_NO_RANDOMIZE = 0x0040000


@pytest.fixture(params=["thread", "address"])
def sanitized(request, tmp_path):
    """The variables that preload such a build. A finding ends the program with status 66."""
    library = VARIANTS / request.param / "lib" / LIBRARY.name
    needed = run(["ldd", library], tmp_path, preload=False).stdout
    (runtime,) = re.findall(r"=> (\S+/lib[at]san\S+)", needed)
    # Older sanitizers can't cope with how widely newer kernels scatter a process's mappings.
    personality = ctypes.CDLL(None).personality
    request.addfinalizer(functools.partial(personality, personality(ADDR_NO_RANDOMIZE)))
    # An interpreter doesn't free all that it has, and it finds the C++ runtime only later.
    return {
        "LD_PRELOAD": f"{runtime} {library} libstdc++.so.6",
        "TSAN_OPTIONS": "halt_on_error=1 exitcode=66 allocator_may_return_null=1",
        "ASAN_OPTIONS": "exitcode=66 detect_leaks=0",
        "UBSAN_OPTIONS": "exitcode=66 print_stacktrace=1",
    }


@pytest.mark.parametrize(
    "setup", ["adaptive", "filled", "sam", "deferred", "async-short", "mapped-short", "use", "full"]
)
def test_random_programs_in_three_threads(setup, sanitized, tmp_path):
    sanitized["ASAN_OPTIONS"] = "exitcode=66"
    assert_same_transcript(tmp_path, "company", setup, 12_000, **sanitized)


@pytest.mark.parametrize("setup", ["managed", "async", "mapped", "full"])
def test_a_random_program_with_resets(setup, sanitized, tmp_path):
    assert_same_transcript(tmp_path, "turns", setup, 12_000, **sanitized)


@pytest.mark.parametrize("seed", range(SEED, SEED + SEEDS // 2))
def test_short_random_programs(seed, sanitized, tmp_path):
    run_a_short_one(seed, tmp_path, **sanitized)


@pytest.mark.parametrize(
    "program",
    [
        test_async_frees.its_stream_may_end_with_another_context,
        test_capture.end_captures_in_every_way,
        test_dumps.ask_itself_for_reports,
        test_ipc.export_two_slices,
        test_ipc.withdraw_records,
        test_native_memory.let_go_of_physical_memory_step_by_step,
        test_native_memory.use_many_streams,
        test_reports.many_threads,
        test_reports.report_while_threads_allocate,
        test_sharing.ask_from_two_threads,
        test_sharing.empty_the_cache,
    ],
)
def test_other_programs(program, sanitized, tmp_path):
    play(program, tmp_path, devices=2, report="r.json", stacks=8, **sanitized)


def test_all_three_kinds_spill_in_several_threads(sanitized, tmp_path):
    program = test_allocator_habits.mix_all_three_in_threads
    play(program, tmp_path, mib=test_allocator_habits.DEVICE >> 20, stacks=8, **sanitized)


@pytest.mark.parametrize("program", test_placement.PROGRAMS_THAT_MOVE)
def test_memory_moves_by_use(program, sanitized, tmp_path):
    play(program, tmp_path, **test_placement.USE, **sanitized)


def test_an_exit_while_threads_allocate(sanitized, tmp_path):
    run([PROGRAMS / "lifecycle", "exit_while_threads_allocate"], tmp_path, **sanitized)


def test_sigterm_while_threads_allocate(sanitized, tmp_path):
    command = [PROGRAMS / "lifecycle", "terminate_while_threads_allocate"]
    run(command, tmp_path, status=-signal.SIGTERM, stacks=8, interval="10ms", **sanitized)


def test_a_fault_in_the_library_would_be_found(sanitized, tmp_path):
    code = "import ctypes; ctypes.CDLL(None).spillway_report(0, ctypes.c_void_p(8), 1)"
    done = run([sys.executable, "-c", code], tmp_path, status=66, **sanitized)
    assert "Sanitizer" in done.stderr and "interpose/api/program.cpp" in done.stderr
