"""`spillway run`, and what all the subcommands share."""

import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys

import pytest

from harness import (
    BUILD,
    COMMAND,
    LIBRARY,
    PATIENCE,
    PROGRAMS,
    ROOT,
    SAMPLES,
    exit_report,
    run,
    spillway,
    started,
)
from spillway import __version__
from spillway.cli import SUBCOMMANDS


def test_a_program_that_ran_out_of_memory_finishes(tmp_path):
    alone = run([PROGRAMS / "outgrow"], tmp_path, status=1, preload=False, mib=64)
    assert alone.stderr == "CUDA error: out of memory\n"
    command = [COMMAND, "run", "--spill", "managed", "--report=r.json", "--", PROGRAMS / "outgrow"]
    done = run(command, tmp_path, preload=False, mib=64, spill="off")
    assert done.stdout.endswith("every byte read back as it was written.\n")
    (device,) = exit_report(tmp_path)["devices"]
    assert device["driver_allocs"] < 0.02 * device["requests"]
    assert "spill tier managed" in spillway(tmp_path, "show", "r.json").stdout


def test_the_program_gets_its_arguments_and_gives_its_status(tmp_path):
    script = 'printf "%s|" "$@"; exit 7'
    done = spillway(tmp_path, "run", "sh", "-c", script, "sh", "--pool", "--", "a b", status=7)
    assert done.stdout == "--pool|--|a b|"


def test_it_becomes_the_program_so_a_signal_ends_that(tmp_path):
    command = [sys.executable, COMMAND, "run", "sh", "-c", "echo $$; read line"]
    # A shell's background jobs, which these tests may be one of, start with SIGINT ignored.
    with started(["env", "--default-signal=INT", *command], tmp_path, preload=False) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == -signal.SIGINT


@pytest.mark.parametrize("locale", [{}, {"LANG": "C", "LC_CTYPE": "POSIX"}, {"LC_ALL": "C.UTF-8"}])
def test_the_program_inherits_nothing_of_pythons(locale, tmp_path):
    command = ["sh", "-c", "grep SigIgn /proc/self/status; env | sort"]
    earlier = PROGRAMS / "libnext_link1.so"
    by_hand = {"LD_PRELOAD": f"{earlier}:{LIBRARY}", "framework_allocator": "auto"}
    direct = run(command, tmp_path, **by_hand, **locale)
    done = spillway(tmp_path, "run", "--", *command, LD_PRELOAD=earlier, **locale)
    assert done.stdout == direct.stdout


@pytest.mark.parametrize(
    ("options", "variables", "named"),
    [
        (["--device-limit", "4Q"], {}, "SPILLWAY_DEVICE_LIMIT='4Q' is not valid; it accepts"),
        (["--headroom=-1"], {}, "SPILLWAY_HEADROOM"),
        ([], {"spill": "disk"}, "SPILLWAY_SPILL"),
        ([], {"pol": "off"}, "SPILLWAY_POL is not a setting"),
        (["--pol=off"], {}, "--pol"),
    ],
)
def test_a_bad_setting_stops_the_program_from_starting(options, variables, named, tmp_path):
    done = spillway(tmp_path, "run", *options, "--", "touch", "started", status=2, **variables)
    assert named in done.stderr and not os.listdir(tmp_path)


@pytest.mark.parametrize(("command", "status"), [([], 2), (["./absent"], 127), (["/"], 126)])
def test_a_program_that_cannot_run_gets_one_line(command, status, tmp_path):
    assert len(spillway(tmp_path, "run", "--", *command, status=status).stderr.splitlines()) == 1


def test_the_prefix_can_move(tmp_path):
    prefix = tmp_path / "my tools"
    for part in "bin", "lib":
        shutil.copytree(BUILD / part, prefix / part)
    (tmp_path / "link").symlink_to(prefix / "bin" / "spillway")
    done = spillway(tmp_path, "run", "cat", "/proc/self/maps", command=tmp_path / "link")
    assert f"{prefix}/lib/libspillway.so" in done.stdout and done.stderr == ""


def test_help_and_the_docs_list_the_settings_that_a_report_does(tmp_path):
    run([PROGRAMS / "routes", "symbol"], tmp_path)
    variables = exit_report(tmp_path)["settings"]
    help_text = spillway(tmp_path, "run", "--help").stdout
    assert len(variables) >= 8 and all(f"({variable};" in help_text for variable in variables)

    page = tmp_path / "settings.md"
    page.write_text("| Variable |\n")
    script = (ROOT / "scripts" / "write_settings_doc.py").read_bytes()
    run([sys.executable, "-", page], tmp_path, stdin=script, PYTHONPATH=BUILD / "lib" / "python")
    assert all(f"`{variable}`" in page.read_text() for variable in variables)
    assert page.read_text() in (ROOT / "docs" / "settings.md").read_text(), "run `make docs`"


def test_running_a_program_needs_only_the_standard_library(tmp_path):
    done = run(
        [sys.executable, "-X", "importtime", COMMAND, "run", "true"], tmp_path, preload=False
    )
    assert "spillway.library" in done.stderr and "rich" not in done.stderr
    run([sys.executable, "-I", "-S", COMMAND, "run", "true"], tmp_path, preload=False)


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_every_subcommand_has_help(name, tmp_path):
    assert re.search(rf"(?m)^ +{name} +\w", spillway(tmp_path, "--help").stdout)
    done = spillway(tmp_path, name, "--help")
    assert done.stdout.startswith(f"usage: spillway {name} ") and done.stderr == ""
    assert len(spillway(tmp_path, name, "--no-such-option", status=2).stderr) < 2000


def test_alone_it_gives_its_version_its_prefix_or_its_help(tmp_path):
    assert spillway(tmp_path, "--version").stdout == f"spillway {__version__}\n"
    assert spillway(tmp_path, "--prefix").stdout == f"{BUILD}\n"
    assert spillway(tmp_path, status=2).stderr == spillway(tmp_path, "--help").stdout


@pytest.mark.parametrize(
    ("words", "sample", "line"),
    [
        (["show"], "report-format-1.json", "reading reports, 1 of 1"),
        (["html", "-o", "p.html"], "report-format-1.json", "reading reports, 1 of 1"),
        (["replay"], "trace.csv", "reading the trace"),
    ],
)
def test_long_work_shows_its_progress_on_a_terminal_and_leaves_no_trace(
    words, sample, line, tmp_path
):
    """The work lasts until this test has seen the line, and supplies the input."""
    ours, theirs = pty.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": theirs}
    command = [sys.executable, "-S", COMMAND, *words, "-"]
    with subprocess.Popen(command, cwd=tmp_path, env={"TERM": "xterm"}, **pipes) as process:
        seen = b""
        while b"0:00:0" not in seen and select.select([ours], [], [], PATIENCE)[0]:
            seen += os.read(ours, 4096)
        output, _ = process.communicate((SAMPLES / sample).read_bytes())
    assert re.sub(r"\x1b\[[\d;?]*[a-z]", "", seen.decode()).startswith(f"spillway: {line} 0:00:0")
    erase_the_line_above = b"\x1b[1A\x1b[2K"
    assert erase_the_line_above in os.read(ours, 65536).rpartition(b"0:00:0")[2]
    assert output.decode() == spillway(tmp_path, *words, SAMPLES / sample).stdout
    os.close(ours)
    os.close(theirs)


def test_a_log_gets_no_progress(tmp_path):
    script = '(sleep 1.8; cat "$1") | "$2" "$3" show -'
    sample = SAMPLES / "report-format-1.json"
    done = run(["sh", "-c", script, "sh", sample, sys.executable, COMMAND], tmp_path, preload=False)
    assert (done.stdout, done.stderr) == (sample.with_suffix(".txt").read_text(), "")


@pytest.mark.parametrize("ignored", ["", "PIPE", "XFSZ", "PIPE,XFSZ,INT,HUP"])
def test_the_program_ignores_just_the_signals_that_the_command_did(ignored, tmp_path):
    start = ["env", "--default-signal", *[f"--ignore-signal={ignored}"] * bool(ignored)]
    command = ["grep", "SigIgn", "/proc/self/status"]
    direct = run([*start, *command], tmp_path, preload=False).stdout
    assert run([*start, COMMAND, "run", "--", *command], tmp_path, preload=False).stdout == direct
    assert (int(direct.split()[1], 16) >> signal.SIGPIPE - 1) % 2 == ("PIPE" in ignored)
