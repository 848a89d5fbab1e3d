"""Fork, exec, signals and every way of ending."""

import os

import pytest

from harness import exit_report, live_through, reports

DEINITIALIZED = 4


@pytest.mark.parametrize("stacks", [0, 16])
def test_a_child_forked_while_threads_allocate_neither_hangs_nor_reports(stacks, tmp_path):
    assert live_through("fork_while_threads_allocate", tmp_path, stacks=stacks).stderr == ""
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
    assert all("no report, as a signal handler called exit" in line for line in lines)
    assert len(lines) + len(reports(tmp_path)) == 60


@pytest.mark.parametrize("preload", [False, True])
def test_calls_after_the_drivers_teardown_get_its_answer(preload, tmp_path):
    options = {"features": "teardown", "preload": preload}
    done = live_through("free_after_the_drivers_teardown", tmp_path, **options)
    assert (done.stdout, done.stderr) == (f"{DEINITIALIZED} {DEINITIALIZED}\n", "")


def test_spillway_makes_no_call_of_its_own_after_the_teardown(tmp_path):
    done = live_through("count_calls_after_the_teardown", tmp_path, features="teardown")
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
