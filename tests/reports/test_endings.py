"""However a process ends, short of a kill or a crash, it leaves a report and the same status."""

import ctypes
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from ctypes import c_char_p

import pytest

from driver import Cuda
from harness import (
    DEPS,
    PROGRAMS,
    ROOT,
    exit_report,
    lacking,
    live_through,
    play,
    reasons_in,
    reports,
    run,
    spillway,
)

SHELL = [b"/bin/sh", b"-c", b'echo "$0 $WORD"; exit 7', b"last"]


def array_of(*words):
    return (c_char_p * (len(words) + 1))(*words)


def end_by(cuda, way):
    libc, words, variables = ctypes.CDLL(None), array_of(*SHELL), array_of(b"WORD=given")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["WORD"] = "inherited"
    cuda.allocate(1000)
    if way == "KeyboardInterrupt":  # Python restores the default action, and raises it again.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)
    if way.startswith("SIG"):
        signal.signal(signal.Signals[way], signal.SIG_DFL)
        os.kill(os.getpid(), signal.Signals[way])
    if way == "broken pipe":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, writer = os.pipe()
        os.close(reader)
        os.write(writer, b"to nobody")
    arguments = {
        "execv": (SHELL[0], words),
        "execvp": (b"sh", words),
        "execve": (SHELL[0], words, variables),
        "execvpe": (b"sh", words, variables),
        "fexecve": (os.open(SHELL[0], os.O_RDONLY), words, variables),
        "execl": (SHELL[0], *SHELL, None),
        "execlp": (b"sh", *SHELL, None),
        "execle": (SHELL[0], *SHELL, None, variables),
    }
    getattr(libc, way)(*arguments.get(way, [7]))


EXECS = ["execv", "execvp", "execve", "execvpe", "fexecve", "execl", "execlp", "execle"]
SIGNALS = ["SIGINT", "SIGHUP", "SIGTERM", "SIGUSR1", "SIGALRM", "SIGXCPU", "SIGQUIT"]


@pytest.mark.parametrize(
    ("way", "ended_by", "status"),
    [
        *((way, "_exit", 7) for way in ["_exit", "_Exit", "quick_exit"]),
        *((way, "exec", 7) for way in EXECS),
        ("exit", "exit", 7),
        ("abort", "SIGABRT", -signal.SIGABRT),
        ("KeyboardInterrupt", "SIGINT", -signal.SIGINT),
        *((name, name, -signal.Signals[name]) for name in SIGNALS),
        ("broken pipe", "SIGPIPE", -signal.SIGPIPE),
    ],
)
def test_each_ending_leaves_one_report_and_its_status(way, ended_by, status, tmp_path):
    alone = play(end_by, tmp_path, way, status=status, preload=False)
    done = play(end_by, tmp_path, way, status=status)
    assert (done.stdout, done.stderr) == (alone.stdout, alone.stderr)
    ((name, report),) = reports(tmp_path).items()
    assert report["ended_by"] == ended_by and report["devices"][0]["bytes_in_use"] == 1000
    assert report["reason"] == ("term" if status < 0 else "exit")
    assert (f"{ended_by} ended the process" in spillway(tmp_path, "show", name).stdout) == (
        status < 0
    )


def go_on_after_a_failed_exec(cuda):
    cuda.allocate(1000)
    with pytest.raises(FileNotFoundError):
        os.execvp("no-such-program", ["no-such-program"])
    subprocess.run(["true"], check=True)  # Its child's exec isn't ours.
    assert os.listdir() == []
    cuda.allocate(1000)


def test_an_exec_that_fails_leaves_no_report(tmp_path):
    play(go_on_after_a_failed_exec, tmp_path)
    assert exit_report(tmp_path)["devices"][0]["requests"] == 2


def work(size):
    Cuda().allocate(size)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_each_of_pythons_workers_leaves_a_report(method, tmp_path):
    code = f"import {__name__} as it; it.start_workers({method!r})"
    run([sys.executable, "-c", code], tmp_path)
    leaked = [report["devices"][0]["bytes_leaked"] for report in reports(tmp_path).values()]
    assert sorted(leaked) == [1000, 2000]


def start_workers(method):
    for size in 1000, 2000:
        worker = multiprocessing.get_context(method).Process(target=work, args=[size])
        worker.start()
        worker.join()
        assert worker.exitcode == 0


def test_a_program_that_signals_its_own_threads_gets_no_report_for_it(tmp_path):
    live_through("signal_its_own_threads", tmp_path)
    assert reasons_in(tmp_path) == ["exit"]


def take_the_name_of_an_earlier_container(cuda):
    for name in f"spillway-{os.uname().nodename}-{os.getpid()}.json", f"trace-{os.getpid()}.csv":
        with open(name, "w") as file:
            file.write('"earlier"')
        os.utime(name, (1, 1))
    cuda.allocate(1000)


def test_files_that_an_earlier_process_with_this_host_name_and_pid_left_are_kept(tmp_path):
    play(take_the_name_of_an_earlier_container, tmp_path, trace="trace-%p.csv")
    for pattern, own in ("*.json", '"reason": "exit"'), ("*.csv", ",allocate,"):
        earlier, later = sorted((each.read_text() for each in tmp_path.glob(pattern)), key=len)
        assert earlier == '"earlier"' and own in later


@pytest.mark.clients
def test_a_go_program_leaves_a_report_and_its_status(tmp_path):
    go = DEPS / "go/bin/go"
    if not go.exists():
        lacking("Go could not be installed")
    compiler = {"CGO_ENABLED": 1, "CC": "gcc", "CGO_CFLAGS": f"-I{DEPS}/cuda-include"}
    compiler |= {"CGO_LDFLAGS": f"-L{PROGRAMS}/sim", "HOME": tmp_path, "GOCACHE": DEPS / "go-cache"}
    build = [go, "build", "-ldflags=-s -w", "-o", "job", ROOT / "tests/clients/job.go"]
    run(build, tmp_path, preload=False, timeout=600, **compiler)
    for arguments, status in ([], 0), (["exit"], 7):
        folder = tmp_path / str(status)
        folder.mkdir()
        assert run([tmp_path / "job", *arguments], folder, status=status).stderr == ""
        assert exit_report(folder)["devices"][0]["bytes_in_use"] == 1000
