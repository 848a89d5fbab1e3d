"""Fork, exec, signals and every way of ending."""

import ctypes
import os
import threading
import time
from ctypes import byref, c_uint64

import pytest

from controls import CONTROLLED
from driver import OUT_OF_MEMORY
from harness import PATIENCE, MiB, exit_report, live_through, play, reports

DEINITIALIZED = 4


@pytest.mark.parametrize("options", [{}, {"stacks": 16}, {"placement": "use"}], ids=str)
def test_a_child_forked_while_threads_allocate_neither_hangs_nor_reports(options, tmp_path):
    assert live_through("fork_while_threads_allocate", tmp_path, **options).stderr == ""
    assert len(reports(tmp_path)) == 1


@pytest.mark.parametrize("options", [{}, {"device_limit": "8M", "log": "off"}])
def test_an_exit_while_threads_allocate_leaves_a_whole_report(options, tmp_path):
    for attempt in range(10):
        (folder := tmp_path / str(attempt)).mkdir()
        done = live_through(
            "exit_while_threads_allocate", folder, features="sam,teardown", **options
        )
        assert done.stderr == "" and exit_report(folder)["devices"][0]["requests"] >= 300


@pytest.mark.parametrize("stacks", [0, 16])
def test_an_exit_from_a_signal_handler_never_hangs(stacks, tmp_path):
    lines = live_through("exit_from_a_signal_handler", tmp_path, stacks=stacks).stderr.splitlines()
    assert all("because a signal handler called exit" in line for line in lines)
    assert len(lines) + len(reports(tmp_path)) == 60


@pytest.mark.parametrize("preload", [False, True])
def test_calls_after_the_drivers_teardown_get_its_answer(preload, tmp_path):
    options = {"features": "teardown", "preload": preload}
    done = live_through("free_after_the_drivers_teardown", tmp_path, **options)
    assert (done.stdout, done.stderr) == (f"{DEINITIALIZED} {DEINITIALIZED}\n", "")


def test_spillway_makes_no_call_of_its_own_after_the_teardown(tmp_path):
    done = live_through(
        "count_calls_after_the_teardown", tmp_path, features="teardown", **CONTROLLED
    )
    assert done.stdout == "0\n" and exit_report(tmp_path)["devices"][0]["bytes_idle"] > 0


def test_nothing_is_left_to_the_program_that_replaces_it(tmp_path):
    alone, seen = (
        live_through("replace_the_process", tmp_path, status=None, preload=preload).stdout
        for preload in (False, True)
    )
    assert "SigBlk" in alone and "fdinfo/2" in alone and seen == alone


def test_a_limit_on_file_sizes_costs_a_warning_and_not_the_exit_status(tmp_path):
    (line,) = live_through("exceed_the_file_size_limit", tmp_path).stderr.splitlines()
    assert "can't write the report" in line and not os.listdir(tmp_path)


@pytest.mark.parametrize("path", ["/dev/full", "/proc/nowhere/r.json", "/dev/null/r.json"])
def test_a_full_disk_or_an_unwritable_path_costs_one_warning(path, tmp_path):
    (line,) = live_through("read_through_the_signal", tmp_path, report=path).stderr.splitlines()
    assert f"can't write the report {path}" in line and "SPILLWAY_REPORT" in line


@pytest.mark.parametrize(
    "case",
    [
        "spill_with_stderr_closed",
        "read_through_the_signal",
        "handle_the_signal_from_before",
        "handle_the_signal_from_after",
    ],
)
def test_the_programs_signals_stay_its_own(case, tmp_path):
    live_through(case, tmp_path, report="off")


def call_back_while_a_pool_grows(cuda, call):
    """The other thread is inside its request, and waits for the context's end."""
    ending, growing = cuda.make("cuCtxCreate_v2", 0, 0), threading.Event()
    cuda.allocate(1000)
    results = []

    def grow():
        cuda.use_device(0)
        cuda.allocate(1000)
        cuda.simulator("simcuda_delay")(b"cuMemGetInfo_v2", 300)
        growing.set()
        cuda.allocate(50 * MiB)

    @ctypes.CFUNCTYPE(None)
    def callback():
        answers = c_uint64(), c_uint64()
        arguments = {"cuMemGetInfo_v2": byref(answers[1]), "cuMemAlloc_v2": 50 * MiB}
        if call == "cuModuleLoadData":
            cuda.fail(call, OUT_OF_MEMORY)
        results.append(cuda.result(call, byref(answers[0]), arguments.get(call, b"image")))
        results.append(answers[1].value)

    thread = threading.Thread(target=grow)
    thread.start()
    growing.wait()
    time.sleep(0.1)
    cuda.simulator("simcuda_while_ending")(callback)
    cuda.call("cuCtxDestroy_v2", ending)
    thread.join()
    print(*results)


@pytest.mark.parametrize(
    ("call", "answers"),
    [("cuMemGetInfo_v2", [0, 512 * MiB]), ("cuMemAlloc_v2", [0, 0]), ("cuModuleLoadData", [2, 0])],
)
def test_a_profiler_may_call_cuda_from_inside_a_contexts_end(call, answers, tmp_path):
    done = play(call_back_while_a_pool_grows, tmp_path, call, device_limit="50%", timeout=PATIENCE)
    assert list(map(int, done.stdout.split())) == answers
