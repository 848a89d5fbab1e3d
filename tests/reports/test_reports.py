"""Reports: what they say, and when and where they appear."""

import contextlib
import ctypes
import fcntl
import os
import re
import resource
import select
import signal
import socket
import threading
from pathlib import Path

import pytest

from driver import spillway_report
from figures import assert_sites_add_up, assert_streams_add_up
from harness import (
    LIBRARY,
    PROGRAMS,
    MiB,
    command_for,
    exit_report,
    play,
    reports,
    run,
    spillway,
    started,
    wait_for,
)

ALLOCATE = [str(PROGRAMS / "routes"), "symbol"]


def in_thread(cuda, name, work):
    def work_and_take_the_name():
        work()
        ctypes.CDLL(None).prctl(15, name)  # PR_SET_NAME

    cuda.in_thread(work_and_take_the_name)


def known_figures(cuda):
    """Holds blocks from two threads on two devices until stdin ends."""
    cuda.make("cuModuleLoadData", b"image")
    small = cuda.allocate(1000)
    cuda.allocate(3 * MiB)
    passed = []
    sizes = 700, 20 * MiB, 300 * MiB
    in_thread(cuda, b"loader", lambda: passed.extend(cuda.allocate(size) for size in sizes))
    cuda.free(passed[0])  # It counts for the thread that allocated it.
    cuda.use_device(1)
    cuda.allocate(5)
    print("ready", flush=True)
    assert os.read(0, 1) == b""
    cuda.free(small)


@contextlib.contextmanager
def running(folder, **options):
    options |= {"report": "r.json", "mib": 256, "devices": 2}
    with started(command_for(known_figures), folder, **options) as process:
        assert process.stdout.readline() == "ready\n"
        yield process
    assert process.returncode == 0


def test_the_signal_and_the_exit_each_leave_a_whole_report(tmp_path):
    with running(tmp_path) as process:
        for number in 2, 3:  # The first spill wrote the first.
            process.send_signal(signal.SIGUSR2)
            report = wait_for(tmp_path / f"r.{number}.json")
    assert sorted(os.listdir(tmp_path)) == ["r.1.json", "r.2.json", "r.3.json", "r.json"]
    assert (report["format"], report["reason"]) == (1, "signal")
    assert (report["process"]["pid"], report["process"]["command"]) == (process.pid, process.args)
    assert report["settings"]["SPILLWAY_REPORT"] == "r.json"
    assert_streams_add_up(report)

    first, second = report["devices"]
    assert (
        re.fullmatch(r"GPU-\w{8}(-\w{4}){3}-\w{12}", first["uuid"])
        and first["uuid"] != second["uuid"]
    )
    live = 1000 + 323 * MiB
    expected = {
        "pci_bus_id": "0000:01:00.0",
        "requests": 5,
        "driver_allocs": 4,
        "bytes_total": 256 * MiB,
        "bytes_outside": 2 * MiB,
        "bytes_free": 14 * MiB,
        "bytes_in_use": live,
        "bytes_in_use_peak": live + 700,
        "bytes_reserved": 240 * MiB,
        "bytes_spilled": 88 * MiB,
        "bytes_leaked": 0,
        "largest_free_block": 3 * MiB,
    }
    assert {field: first[field] for field in expected} == expected
    assert first["pools"]["small"]["usage"]["bytes_padding"] == 24
    assert second["bytes_in_use"] == 5
    assert [(each["name"], each["device"], each["bytes_in_use"]) for each in report["streams"]] == [
        ("main", 0, 1000 + 3 * MiB),
        ("loader", 0, 320 * MiB),
        ("main", 1, 5),
    ]

    last = exit_report(tmp_path)
    assert_streams_add_up(last)
    assert [device["bytes_leaked"] for device in last["devices"]] == [323 * MiB, 5]


def test_another_signal_can_be_chosen(tmp_path):
    with running(tmp_path, signal="hup") as process:
        process.send_signal(signal.SIGHUP)
        assert wait_for(tmp_path / "r.2.json")["reason"] == "signal"


def raise_the_signal(cuda):
    signal.raise_signal(signal.SIGUSR2)
    wait_for(Path("r.1.json"))


def test_with_the_signal_off_it_does_what_it_did_before(tmp_path):
    play(raise_the_signal, tmp_path, signal="off", status=-signal.SIGUSR2)


def be_signalled_from_outside(cuda):
    os.system(f"kill -USR2 {os.getpid()}")
    wait_for(Path("r.1.json"))


def test_the_programs_own_handler_still_runs(tmp_path):
    *python, code = command_for(be_signalled_from_outside)
    install = "import signal; signal.signal(signal.SIGUSR2, lambda *_: print('mine')); "
    assert run([*python, install + code], tmp_path, report="r.json").stdout == "mine\n"


def report_while_threads_allocate(cuda):
    def work():
        cuda.use_device(0)
        while not Path("r.20.json").exists():
            for pointer in [cuda.allocate(size) for size in (100, 3 * MiB, 50 * MiB)]:
                cuda.free(pointer)

    for _ in range(3):
        threading.Thread(target=work).start()
    for number in range(1, 21):
        os.kill(os.getpid(), signal.SIGUSR2)
        wait_for(Path(f"r.{number}.json"))


def test_reports_add_up_while_threads_allocate(tmp_path):
    assert play(report_while_threads_allocate, tmp_path, report="r.json", stacks=8).stderr == ""
    assert len(reports(tmp_path)) == 21
    for report in reports(tmp_path).values():
        assert_streams_add_up(report)
        assert_sites_add_up(report)


def allocate_while_a_report_is_stuck(cuda):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    room = fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 4096)
    for _ in range(room // 1000):  # Each adds a stream to the report.
        in_thread(cuda, b"holder", lambda: cuda.allocate(100))
    signal.raise_signal(signal.SIGUSR2)
    select.select([reader], [], [])
    for size in 100, 3 * MiB, 100 * MiB:
        cuda.free(cuda.allocate(size))
    os.set_blocking(reader, True)
    assert len(os.fdopen(reader).read()) > room


def test_a_report_that_is_stuck_on_its_way_out_stalls_no_request(tmp_path):
    play(allocate_while_a_report_is_stuck, tmp_path, report="pipe", timeout=30)


def many_threads(cuda):
    cuda.allocate(100)
    for _ in range(300):
        in_thread(cuda, b"short", lambda: cuda.free(cuda.allocate(100)))
    assert [stream["name"] for stream in spillway_report(scope=1)["streams"]] == ["main"]


def test_ended_threads_are_folded(tmp_path):
    play(many_threads, tmp_path)
    report = exit_report(tmp_path)
    assert len(report["streams"]) < 70 and report["devices"][0]["requests"] == 301
    assert_streams_add_up(report)


def many_live_streams(cuda):
    for size in range(1, 3001):
        cuda.make("cuMemAllocAsync", size, cuda.new_stream())


def test_of_very_many_streams_the_heaviest_are_listed_and_the_rest_summed(tmp_path):
    play(many_live_streams, tmp_path, mib=8192, report="r.json")
    report = exit_report(tmp_path)
    held = {(each["name"], each["id"]): each["bytes_in_use"] for each in report["streams"]}
    assert held.pop(("other streams", 0)) == sum(range(1, 1978))
    assert sorted(held.values()) == list(range(1978, 3001))
    assert_streams_add_up(report)
    assert "other streams" in spillway(tmp_path, "show", "r.json").stdout


def reset_with_a_live_block(cuda):
    cuda.allocate(1234)
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)


def test_blocks_that_outlive_their_context_are_leaks(tmp_path):
    play(reset_with_a_live_block, tmp_path)
    (device,) = exit_report(tmp_path)["devices"]
    assert (device["bytes_leaked"], device["bytes_in_use"], device["bytes_reserved"]) == (
        1234,
        0,
        0,
    )


def reuse_a_handle_on_another_device(cuda):
    handles = set()
    for device, size in enumerate([1000, 2000]):
        context = cuda.make("cuCtxCreate_v2", 0, device)
        cuda.free(cuda.allocate(size))
        cuda.call("cuCtxDestroy_v2", context)
        handles.add(context)
    assert len(handles) == 1


def test_a_reused_context_handle_counts_for_its_new_device(tmp_path):
    play(reuse_a_handle_on_another_device, tmp_path, devices=2)
    devices = exit_report(tmp_path)["devices"]
    assert {each["ordinal"]: each["bytes_in_use_peak"] for each in devices} == {0: 1000, 1: 2000}


def test_a_free_in_a_late_destructor_is_no_leak(tmp_path):
    done = run(["true"], tmp_path, LD_PRELOAD=f"{LIBRARY} {PROGRAMS}/liblate_free.so")
    (device,) = exit_report(tmp_path)["devices"]
    assert (done.stdout, device["requests"], device["bytes_leaked"]) == ("freed: 0\n", 1, 0)


def fork(cuda):
    cuda.allocate(100)
    for ending, status in [(ctypes.CDLL(None).exit, 0), (signal.raise_signal, -signal.SIGUSR2)]:
        child = os.fork()
        if child == 0:
            ending(-status)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
    assert not os.listdir()


def test_a_forked_child_writes_no_report_and_keeps_no_handler(tmp_path):
    play(fork, tmp_path)
    assert len(reports(tmp_path)) == 1


def do_nothing(cuda):
    print(os.getpid())


def test_the_default_name_has_the_host_and_the_pid(tmp_path):
    pid = play(do_nothing, tmp_path).stdout.strip()
    assert os.listdir(tmp_path) == [f"spillway-{socket.gethostname()}-{pid}.json"]


def test_folders_are_created_and_a_chdir_does_not_move_the_report(tmp_path):
    *python, code = command_for(do_nothing)
    job = {"SLURM_JOB_ID": 77, "SLURM_PROCID": 0, "OMPI_COMM_WORLD_RANK": 3}
    (tmp_path / "elsewhere").mkdir()
    chdir = "import os; os.chdir('elsewhere'); "
    run([*python, chdir + code], tmp_path, report="a/%j/r%r.json", **job)
    assert reports(tmp_path / "a" / "77")["r3.json"]["process"]["rank"] == 3


@pytest.mark.parametrize("separator", [";", "&"], ids=["in turn", "at once"])
def test_processes_of_one_run_keep_each_others_reports(separator, tmp_path):
    script = f'for i in 1 2 3 4 5 6; do "$@" {separator} done; wait'
    run(["sh", "-c", script, "sh", *ALLOCATE], tmp_path, report="r.json")
    found = reports(tmp_path)
    assert len(os.listdir(tmp_path)) == len(found) == 6
    del found["r.json"]
    assert all(name == f"r-{report['process']['pid']}.json" for name, report in found.items())


def test_a_report_can_go_to_standard_output(tmp_path):
    assert '"reason": "exit"' in run(ALLOCATE, tmp_path, report="/proc/self/fd/1").stdout


def test_reports_can_be_turned_off(tmp_path):
    run(ALLOCATE, tmp_path, report="OFF")
    assert not os.listdir(tmp_path)


def run_out_of_disk(cuda):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    for _ in range(2):
        cuda.try_allocate(2**40)


def test_a_report_that_does_not_fit_costs_one_warning_and_leaves_no_part(tmp_path):
    done = play(run_out_of_disk, tmp_path)
    assert done.stderr.count("can't write the report") == 1
    assert not os.listdir(tmp_path)


def test_a_command_line_need_not_be_utf8(tmp_path):
    run([*command_for(do_nothing), b"caf\xe9", ""], tmp_path)
    assert exit_report(tmp_path)["process"]["command"][-2:] == ["caf\ufffd", ""]


def test_bad_settings_get_one_warning_each_and_the_defaults(tmp_path):
    done = run(ALLOCATE, tmp_path, device_limit="4Q\nx", pol="off")
    bad_value, unknown = done.stderr.splitlines()
    assert bad_value.startswith("spillway: SPILLWAY_DEVICE_LIMIT='4Q?x' is not valid; it accepts")
    assert unknown.startswith("spillway: SPILLWAY_POL is not") and "SPILLWAY_POOL" in unknown
    assert done.stdout == "1\n"
    assert exit_report(tmp_path)["settings"]["SPILLWAY_DEVICE_LIMIT"] == "none"


@pytest.mark.parametrize(("level", "lines"), [("off", 0), ("warn", 1), ("info", 3), ("debug", 4)])
def test_the_log_level_sets_how_much_is_said(level, lines, tmp_path):
    said = run(ALLOCATE, tmp_path, log=level, pool="wrong").stderr.splitlines()
    assert len(said) == lines and all(line.startswith("spillway: ") for line in said)
