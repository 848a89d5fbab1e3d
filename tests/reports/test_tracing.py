"""SPILLWAY_TRACE records every request, in order, however the program ends."""

import csv
import fcntl
import itertools
import json
import os
import re
import resource
import shlex
import signal
import threading

import pytest

from harness import PATIENCE, PROGRAMS, MiB, command_for, exit_report, play, run, spillway

HEADER = "Thread,Time,Action,Pointer,Size,Stream"
ROW = r"\d+,\d\d:\d\d:\d\d\.\d{6},(allocate|free|allocate failure),0x[0-9a-f]+,\d+,0x[0-9a-f]+"


def rows_of(path):
    header, *lines = path.read_text().split("\n")
    assert header == HEADER and lines.pop() == ""
    assert all(re.fullmatch(ROW, line) for line in lines)
    return [(action, int(size)) for _, _, action, _, size, _ in csv.reader(lines)]


def make_each_kind_of_request(cuda):
    stream = cuda.new_stream()
    first = cuda.allocate(1000)
    cuda.call("cuMemFreeAsync", cuda.allocate(3 * MiB), stream)
    cuda.free(cuda.make("cuMemAllocAsync", 77, stream))
    assert cuda.try_allocate(100 * MiB) != 0 and cuda.result("cuMemFree_v2", first + 1) != 0
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    print(threading.get_native_id(), hex(first), hex(stream))


@pytest.mark.any_driver
def test_each_request_is_one_line(tmp_path):
    options = {"trace": "logs/t.csv", "device_limit": "64M", "spill": "off"}
    thread, pointer, stream = play(make_each_kind_of_request, tmp_path, **options).stdout.split()
    assert rows_of(tmp_path / "logs/t.csv") == [
        ("allocate", 1000),
        *((action, size) for size in (3 * MiB, 77) for action in ("allocate", "free")),
        ("allocate failure", 100 * MiB),
        ("free", 1000),
    ]
    rows = list(csv.DictReader((tmp_path / "logs/t.csv").read_text().splitlines()))
    assert (rows[0]["Thread"], rows[0]["Pointer"], rows[3]["Stream"]) == (thread, pointer, stream)


def test_the_traces_of_many_threads_and_devices_add_up_to_the_report(tmp_path):
    command = [PROGRAMS / "differential", "company", "1", "6000"]
    run(command, tmp_path, trace="t.csv", devices=2, mib=8192, log="off")
    devices = exit_report(tmp_path)["devices"]
    files = sorted(tmp_path.glob("t*.csv"))
    assert [path.name for path in files] in (["t.csv", "t.dev0.csv"], ["t.csv", "t.dev1.csv"])
    replayed = []
    for path in files:
        done = spillway(tmp_path, "replay", "--json", path)
        assert all("failed" in line for line in done.stderr.splitlines())
        answers = json.loads(done.stdout)
        replayed.append((answers["requests"], answers["bytes_in_use_peak"]))
    expected = [
        (each["requests"] - each["refusals"], each["bytes_in_use_peak"]) for each in devices
    ]
    assert sorted(replayed) == sorted(expected)


def allocate(cuda, size, die=False):
    cuda.allocate(size)
    if die:
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_program_loses_no_line(tmp_path):
    play(allocate, tmp_path, 5, True, trace="t.csv", status=-signal.SIGKILL)
    assert rows_of(tmp_path / "t.csv") == [("allocate", 5)]


def test_an_earlier_runs_trace_is_replaced_but_not_one_of_this_run(tmp_path):
    (tmp_path / "t.csv").write_text("from an earlier run\n" * 100)
    os.utime(tmp_path / "t.csv", (0, 0))
    first, *others = (shlex.join(command_for(allocate, size)) for size in (1, 2, 3))
    run(["sh", "-c", f"{first}; {others[0]} & {others[1]}; wait"], tmp_path, trace="t.csv")
    assert rows_of(tmp_path / "t.csv") == [("allocate", 1)]
    assert sorted(rows_of(path) for path in tmp_path.glob("t-*.csv")) == [
        [("allocate", 2)],
        [("allocate", 3)],
    ]


def test_the_devices_share_a_stream(tmp_path):
    command = [PROGRAMS / "differential", "turns", "1", "500"]
    assert run(command, tmp_path, trace="/dev/stderr", devices=2).stderr.count(HEADER) == 2


def test_a_folder_or_a_stream_will_do(tmp_path):
    play(allocate, tmp_path, 5, trace=".")
    assert [rows_of(path) for path in tmp_path.glob("spillway-*.csv")] == [[("allocate", 5)]]
    assert play(allocate, tmp_path, 5, trace="/dev/stdout").stdout.startswith(HEADER + "\n")


@pytest.mark.parametrize("path", ["/dev/full", "/proc/nowhere/t.csv"])
def test_an_unwritable_trace_costs_one_warning(path, tmp_path):
    (line,) = play(allocate, tmp_path, 5, trace=path).stderr.splitlines()
    assert f"can't write the trace {path}" in line and "SPILLWAY_TRACE" in line


def fill_the_disk(cuda):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    for _ in range(50):
        cuda.allocate(1000)


def test_a_full_disk_leaves_whole_lines(tmp_path):
    (line,) = play(fill_the_disk, tmp_path, trace="t.csv", report="off").stderr.splitlines()
    assert "can't write the trace" in line and 5 < len(rows_of(tmp_path / "t.csv")) < 10


def close_every_file(cuda):
    cuda.allocate(1)
    os.closerange(3, 100)
    for _ in range(10):
        os.open("own.txt", os.O_WRONLY | os.O_CREAT)
    cuda.allocate(2)


def test_nothing_is_written_into_a_file_of_the_programs(tmp_path):
    assert "has closed its file" in play(close_every_file, tmp_path, trace="t.csv").stderr
    assert (tmp_path / "own.txt").read_text() == ""


def allocate_past_a_stalled_pipe(cuda, reads_at_last):
    os.mkfifo("pipe")
    pipe = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
    for _ in range(2):
        cuda.in_thread(lambda: [cuda.free(cuda.allocate(1000)) for _ in range(500)])
    os.set_blocking(pipe, True)
    with open(pipe, closefd=False) as lines:
        for line in itertools.islice(lines, 2001 * reads_at_last):
            print(line, end="")


def test_a_stalled_pipe_holds_up_no_thread_and_loses_no_line(tmp_path):
    done = play(allocate_past_a_stalled_pipe, tmp_path, True, trace="pipe", timeout=PATIENCE)
    (tmp_path / "t.csv").write_text(done.stdout)
    assert rows_of(tmp_path / "t.csv") == [("allocate", 1000), ("free", 1000)] * 1000
    assert done.stderr == ""


def test_one_that_is_never_read_costs_a_warning_at_exit(tmp_path):
    done = play(allocate_past_a_stalled_pipe, tmp_path, False, trace="pipe", timeout=PATIENCE)
    (line,) = done.stderr.splitlines()
    assert "can't write the trace" in line and "the last lines are lost" in line
