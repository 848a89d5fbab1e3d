"""`spillway run` and `spillway show`."""

import json
import os
import shutil
import sys

import pytest

from harness import BUILD, COMMAND, LIBRARY, PROGRAMS, ROOT, exit_report, run

SAMPLE = ROOT / "tests" / "samples" / "report-format-1.json"


def spillway(folder, *arguments, command=COMMAND, **options):
    # Not through PATH, where `python3` may be a script that changes the environment.
    return run([sys.executable, command, *arguments], folder, preload=False, **options)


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


def test_a_format_1_report_reads_as_tables(tmp_path):
    assert spillway(tmp_path, "show", SAMPLE).stdout == SAMPLE.with_suffix(".txt").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_on_windows_with_unknown_fields_reads_the_same(encoding, tmp_path):
    text = json.dumps(json.loads(SAMPLE.read_text()) | {"later": [1]}, indent=2)
    (tmp_path / "r.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert spillway(tmp_path, "show", "r.json").stdout == spillway(tmp_path, "show", SAMPLE).stdout


def test_names_cannot_drive_the_terminal(tmp_path):
    text = SAMPLE.read_text()
    for name in "loader", "Simulated GPU", "./solver", "node7", "is full":
        text = text.replace(name, r"\u001b[2J\ud800")
    (tmp_path / "r.json").write_text(text)
    shown = spillway(tmp_path, "show", "r.json").stdout
    assert "\x1b" not in shown and shown.count(r"\x1b[2J") == 6


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (SAMPLE.read_bytes()[:500], "cut short"),
        (b"\xff\x00\xfe", "not JSON"),
        (b"[]", "not an object"),
        (b"[" * 1_000_000, "nested"),
        (b'{"format": 2}', "newer"),
        (b'{"format": 1}', "process is missing"),
        (SAMPLE.read_bytes().replace(b'"requests": 5', b'"requests": "5"'), "devices[0].requests"),
        (SAMPLE.read_bytes().replace(b'"requests": 5', b'"requests": -5'), "out of range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_report_gets_one_line_and_the_others_are_still_shown(content, fault, tmp_path):
    if content is not None:
        (tmp_path / "bad.json").write_bytes(content)
    done = spillway(tmp_path, "show", "bad.json", SAMPLE, status=2)
    (line,) = done.stderr.splitlines()
    assert line.startswith("spillway: bad.json: ") and fault in line
    assert done.stdout == SAMPLE.with_suffix(".txt").read_text()
