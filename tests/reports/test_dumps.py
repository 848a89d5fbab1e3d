"""Reports on SIGTERM, at an interval and through `spillway snapshot`."""

import fcntl
import json
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from driver import spillway_report
from harness import (
    MiB,
    command_for,
    exit_report,
    live_through,
    play,
    reasons_in,
    reports,
    run,
    spillway,
    started,
    wait_for,
    wait_until,
)
from schema import faults_in

TERMINATED = -signal.SIGTERM
NOBODY = 65534


@pytest.mark.parametrize(
    "case",
    [
        "terminate_while_asleep",
        "terminate_while_threads_allocate",
        *["terminate_inside_a_request"] * 3,
    ],
)
def test_sigterm_leaves_a_report_and_ends_the_process_as_it_would_have(case, tmp_path):
    done = live_through(case, tmp_path, status=TERMINATED, stacks=16, report="r.json")
    assert (done.stdout, done.stderr) == ("", "") and os.listdir(tmp_path) == ["r.1.json"]
    report = reports(tmp_path)["r.1.json"]
    assert report["reason"] == "term" and report["devices"][0]["requests"] >= 3
    assert "SIGTERM ended the process" in spillway(tmp_path, "show", "r.1.json").stdout


def terminate_with_a_stuck_report(cuda):
    cuda.allocate(1000)
    os.mkfifo("pipe")
    fcntl.fcntl(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), fcntl.F_SETPIPE_SZ, 4096)
    signal.raise_signal(signal.SIGTERM)


def test_a_report_that_is_stuck_does_not_keep_the_process_alive(tmp_path):
    play(terminate_with_a_stuck_report, tmp_path, report="pipe", status=TERMINATED, timeout=30)


def allocate(cuda):
    cuda.allocate(1000)


def test_a_kill_during_a_dump_leaves_no_file_behind(tmp_path):
    """The dump is written, and then waits for the lock on the report that it is to replace."""
    with open(tmp_path / "r.json", "w") as earlier:
        fcntl.flock(earlier, fcntl.LOCK_EX)
        with started(command_for(allocate), tmp_path, report="r.json") as process:
            waiter = re.compile(rf"-> FLOCK +\w+ +WRITE +{process.pid} ")
            wait_until(lambda: waiter.search(Path("/proc/locks").read_text()))
            process.kill()
    assert os.listdir(tmp_path) == ["r.json"]
    os.remove(tmp_path / "r.json")


def count_threads_while_everything_runs(cuda):
    before = {path.name for path in Path("/proc/self/task").iterdir()}
    cuda.free(cuda.allocate(1000))
    os.kill(os.getpid(), signal.SIGUSR2)
    wait_until(lambda: {"signal", "interval"} <= set(reasons_in(Path.cwd())))
    names = {path.name: (path / "comm").read_text() for path in Path("/proc/self/task").iterdir()}
    ours = sorted(name for name in names.values() if name.startswith("spillway"))
    assert ours == ["spillway\n", "spillway-device\n"]
    assert all(name in ours for thread, name in names.items() if thread not in before)


def test_one_thread_serves_every_kind_of_report_and_one_serves_the_device(tmp_path):
    play(count_threads_while_everything_runs, tmp_path, interval="1s", trace="t.csv")


@pytest.mark.parametrize("case", ["find_the_default_action", "call_the_replaced_handler"])
def test_the_program_cannot_tell_that_sigterm_is_handled(case, tmp_path):
    live_through(case, tmp_path)
    assert reasons_in(tmp_path) == ["exit"]


def raise_sigterm(cuda):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    "setup",
    [
        "signal(SIGTERM, lambda *_: None)",
        "signal(SIGTERM, SIG_IGN)",
        "pthread_sigmask(SIG_BLOCK, [SIGTERM])",
    ],
)
def test_a_sigterm_that_would_not_have_ended_the_process_writes_nothing(setup, tmp_path):
    *python, code = command_for(raise_sigterm)
    run([*python, f"from signal import *; {setup}; {code}"], tmp_path)
    assert reasons_in(tmp_path) == ["exit"]


def test_a_containers_first_process_still_ignores_sigterm(tmp_path):
    contained = ["unshare", "--pid", "--fork"]
    if run([*contained, "true"], tmp_path, status=None).returncode != 0:
        pytest.skip("it needs the right to make a namespace")
    run([*contained, *command_for(raise_sigterm)], tmp_path)
    assert reasons_in(tmp_path) == ["exit"]


def terminate_a_child(cuda):
    if (child := os.fork()) == 0:
        time.sleep(20)
        os._exit(0)
    os.kill(child, signal.SIGTERM)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == TERMINATED


def test_a_forked_child_ends_on_sigterm_with_no_report(tmp_path):
    play(terminate_a_child, tmp_path)
    assert reasons_in(tmp_path) == ["exit"]


def outlast_some_intervals(cuda):
    cuda.allocate(2048 * MiB)
    while not any(int(path.stem[2:]) >= 9 for path in Path().glob("r.*.json")):
        time.sleep(0.005)


def test_only_the_latest_periodic_reports_are_kept_and_no_other_goes(tmp_path):
    play(outlast_some_intervals, tmp_path, interval="20ms", report="r.json")
    assert reasons_in(tmp_path) == ["exit", *["interval"] * 5, "spill"]
    numbers = [
        int(name.split(".")[1])
        for name, each in reports(tmp_path).items()
        if each["reason"] == "interval"
    ]
    assert max(numbers) >= 9 and max(numbers) - min(numbers) <= 5


def spike_and_rest(cuda):
    cuda.allocate(MiB)
    for step in range(5000):
        cuda.free(cuda.allocate(1500 * MiB if step == 1234 else 100))
    time.sleep(2.3)


def test_the_timeline_keeps_a_single_requests_peak_and_goes_on_while_the_program_rests(tmp_path):
    play(spike_and_rest, tmp_path)
    report = exit_report(tmp_path)
    timeline, (device,) = report["timeline"], report["devices"]
    assert len(timeline) == 256
    # A sample may end while the block is live, and then the next starts with it.
    spike, *next_one = (each for each in timeline if each["bytes_in_use_peak"] > 2 * MiB)
    assert 1234 < spike["allocations"] < 1500 and len(next_one) == (spike["bytes_in_use"] > 2 * MiB)
    for field in "bytes_in_use_peak", "bytes_reserved_peak", "bytes_spilled_peak":
        assert spike[field] == device[field] > 0
    seconds = [each["seconds"] for each in timeline]
    assert seconds == sorted(seconds) and seconds[-1] <= report["process"]["seconds"]
    assert sum(each["allocations"] == 5001 for each in timeline) >= 2


def channel_of(pid):
    links = [os.path.realpath(path) for path in Path(f"/proc/{pid}/fd").iterdir()]
    names = [f"spillway-{link.rpartition('[')[2][:-1]}" for link in links if "socket:" in link]
    return next(
        (f"\0{name}" for name in names if f"@{name}\n" in Path("/proc/net/unix").read_text()), None
    )


def wait_with_handlers(cuda):
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, lambda *_: os._exit(9))
    cuda.allocate(1234)
    print("ready", flush=True)
    sys.stdin.read()


@pytest.fixture
def waiting(request, tmp_path):
    options = {"report": "r.json"} | getattr(request, "param", {})
    with started(command_for(wait_with_handlers), tmp_path, **options) as process:
        assert process.stdout.readline() == "ready\n"
        yield str(process.pid)
    assert process.returncode == 0


def test_a_snapshot_sends_no_signal_and_goes_where_it_is_asked_to(waiting, tmp_path):
    assert spillway(tmp_path, "snapshot", waiting).stdout == f"{tmp_path}/r.1.json\n"
    assert spillway(tmp_path, "snapshot", waiting, "-o", "mine/a.json").stdout == ""
    printed = json.loads(spillway(tmp_path, "snapshot", waiting, "-o", "-").stdout)
    for report in printed, wait_for(tmp_path / "r.1.json"), wait_for(tmp_path / "mine/a.json"):
        assert (report["reason"], report["devices"][0]["bytes_in_use"]) == ("api", 1234)
    assert sorted(os.listdir(tmp_path)) == ["mine", "r.1.json"]


@pytest.mark.parametrize("waiting", [{"report": "off", "signal": "off"}], indirect=True)
def test_with_reports_off_a_snapshot_needs_a_file_of_its_own(waiting, tmp_path):
    assert "-o FILE" in spillway(tmp_path, "snapshot", waiting, status=2).stderr
    spillway(tmp_path, "snapshot", waiting, "-o", "a.json")
    assert reasons_in(tmp_path) == ["api"]


def test_a_client_that_hangs_up_or_talks_nonsense_does_no_harm(waiting, tmp_path):
    for request in b"", b"t", b"?" * 1000:
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(channel_of(waiting))
            client.sendall(request)
    assert spillway(tmp_path, "snapshot", waiting).stdout.endswith("r.1.json\n")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
@pytest.mark.parametrize("request_byte", [b"f", b"t"])
def test_another_user_gets_nothing(request_byte, waiting, tmp_path):
    with socket.socket(socket.AF_UNIX) as client:
        name = channel_of(waiting)
        os.seteuid(NOBODY)
        try:
            client.connect(name)
        finally:
            os.seteuid(0)
        with pytest.raises((ConnectionError, EOFError)):
            client.sendall(request_byte)
            if not client.recv(1):
                raise EOFError
    assert not os.listdir(tmp_path)


def test_a_process_that_cannot_answer_gets_one_line_and_is_left_alone(tmp_path):
    with started(["sh", "-c", "echo ready; read line"], tmp_path) as shell:
        shell.stdout.readline()
        for pid, words in (
            (shell.pid, "hasn't initialised CUDA"),
            (2**22 + 1, "no process"),
            (0, "no process"),
        ):
            (line,) = spillway(tmp_path, "snapshot", str(pid), status=2).stderr.splitlines()
            assert words in line
        assert shell.poll() is None


def take_over_the_channels_descriptor(cuda):
    name = channel_of(os.getpid())
    if (child := os.fork()) == 0:
        os._exit(channel_of(os.getpid()) is not None)
    assert os.waitpid(child, 0)[1] == 0

    (number,) = (
        int(path.name)
        for path in Path("/proc/self/fd").iterdir()
        if name[10:] in os.path.realpath(path)
    )
    with (
        socket.socket(socket.AF_UNIX) as own,
        socket.socket(socket.AF_UNIX) as client,
        socket.socket(socket.AF_UNIX) as waker,
    ):
        own.bind("own")
        own.listen()
        time.sleep(0.1)  # Spillway's thread is waiting by now, which keeps its socket open.
        os.dup2(own.fileno(), number)
        client.connect("own")
        waker.connect_ex(name)
        for count in 1, 2:  # The second report shows that the thread has been round its whole loop.
            os.kill(os.getpid(), signal.SIGUSR2)
            wait_until(lambda count=count: len(reasons_in(Path.cwd())) == count)
        own.settimeout(5)
        own.accept()


def test_the_channel_is_not_inherited_and_takes_no_connection_of_the_programs(tmp_path):
    play(take_over_the_channels_descriptor, tmp_path)


def ask_itself_for_reports(cuda):
    for request in b"f", b"t":
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(channel_of(os.getpid()))
            client.sendall(request)
            for size in range(1, 500):
                cuda.free(cuda.allocate(size * 10_000))
            assert client.makefile("rb").read()
    print(json.dumps([spillway_report(scope) for scope in (0, 1)]))


def test_the_reports_of_the_header_keep_to_the_schema_and_a_threads_is_brief(tmp_path):
    whole, brief = json.loads(play(ask_itself_for_reports, tmp_path, stacks=4).stdout)
    assert faults_in(whole) == faults_in(brief) == []
    assert all(whole[name] and not brief[name] for name in ("sites", "timeline", "pages"))
    assert len(faults_in(whole | {"later": 1, "reason": "whim"})) == 2
