"""`spillway run`."""

import os
import shutil
import sys

import pytest

from harness import BUILD, COMMAND, LIBRARY, PROGRAMS, ROOT, exit_report, run, spillway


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


def test_the_program_inherits_nothing_of_pythons(tmp_path):
    command = ["sh", "-c", "grep SigIgn /proc/self/status; env | sort"]
    earlier = PROGRAMS / "libnext_link1.so"
    direct = run(command, tmp_path, LD_PRELOAD=f"{earlier}:{LIBRARY}")
    assert spillway(tmp_path, "run", "--", *command, LD_PRELOAD=earlier).stdout == direct.stdout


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
