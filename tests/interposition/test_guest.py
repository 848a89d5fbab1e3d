"""Spillway as a guest in the program's threads and locks: tests/clients/guest.cpp."""

import shutil

import pytest

from harness import LIBRARY, PATIENCE, PROGRAMS, TIERS, reports, run

CALLS_BACK = PROGRAMS / "libcalls_back.so"

# The cancellation points of pthreads(7) that a library like this one might come to call.
CANCELLATION_POINTS = [
    "accept",
    "accept4",
    "clock_nanosleep",
    "close",
    "connect",
    "creat",
    "fdatasync",
    "fsync",
    "msync",
    "nanosleep",
    "open",
    "open64",
    "openat",
    "pause",
    "poll",
    "ppoll",
    "pread",
    "pread64",
    "pselect",
    "pthread_join",
    "pwrite",
    "read",
    "readv",
    "recv",
    "recvfrom",
    "recvmsg",
    "select",
    "sem_wait",
    "send",
    "sendmsg",
    "sendto",
    "sigtimedwait",
    "sigwait",
    "sleep",
    "usleep",
    "wait",
    "waitpid",
    "write",
    "writev",
    "__open_2",
    "__poll_chk",
    "__pread_chk",
    "__read_chk",
    "__recv_chk",
]


def guest(folder, *arguments, **options):
    return run([PROGRAMS / "guest", *arguments], folder, timeout=PATIENCE, **options)


@pytest.mark.parametrize("doing", ["load", "look-up", "allocate"])
def test_a_forked_child_can_load_a_library_whatever_another_thread_was_doing(doing, tmp_path):
    guest(tmp_path, "fork_beside_the_loader", doing, stacks=8)


def test_two_threads_start_cuda_though_one_is_in_a_constructor(tmp_path):
    guest(tmp_path, "start_from_a_constructor_and_beside_it", CALLS_BACK, stacks=8)


@pytest.mark.parametrize("stacks", [0, 8])
def test_two_threads_allocate_though_one_is_listing_the_modules(stacks, tmp_path):
    guest(tmp_path, "allocate_while_listing_modules_and_beside_it", stacks=stacks)


@pytest.mark.parametrize("options", [{}, {"stacks": 8, "trace": "t.csv", "spill": "sam"}])
def test_a_thread_is_cancelled_only_after_its_requests(options, tmp_path):
    guest(tmp_path, "allocate_with_a_cancellation_pending", mib=64, **options)


@pytest.mark.parametrize("preload", [False, True])
def test_a_thread_that_the_driver_lets_be_cancelled_unwinds_through_the_hook(preload, tmp_path):
    guest(tmp_path, "be_cancelled_inside_the_driver", preload=preload)


def test_the_library_calls_every_cancellation_point_through_its_wrapper(tmp_path):
    symbols = run(["nm", LIBRARY], tmp_path, preload=False).stdout.split()
    names = {symbol.partition("@")[0] for symbol in symbols}
    called = names.intersection(CANCELLATION_POINTS)
    assert "write" in called and [name for name in called if f"__wrap_{name}" not in names] == []


@pytest.mark.parametrize(
    "options",
    [{}, {"stacks": 128, "trace": "t.csv"}, {"placement": "use"}, *({"spill": t} for t in TIERS)],
)
def test_a_thread_with_the_smallest_stack_can_spill_and_be_refused(options, tmp_path):
    # The simulator's own first call of each function would take more than Spillway does.
    done = guest(tmp_path, "spill_on_the_smallest_stack", "1024", mib=64, LD_BIND_NOW=1, **options)
    assert "spills to" in done.stderr and "out of memory" in done.stderr


@pytest.mark.parametrize("way", ["_exit", "raise"])
def test_a_handler_that_interrupts_a_request_ends_it_with_a_report_or_a_line(way, tmp_path):
    done = guest(tmp_path, "end_from_inside_a_request", way, stacks=8)
    lines = done.stderr.splitlines()
    assert set(lines) == {
        "spillway: no final report was written, because a signal ended the program while "
        "Spillway was updating its statistics"
    }
    assert 0 < len(reports(tmp_path)) == int(done.stdout) - len(lines)


def test_loading_a_library_costs_the_same_however_many_are_loaded(tmp_path):
    for number in range(200):
        shutil.copy(CALLS_BACK, tmp_path / f"{number}.so")
    second, last = map(int, guest(tmp_path, "load_many_libraries", tmp_path).stdout.split())
    assert 0 < last == second
