"""Python's frames in stacks, on each supported CPython."""

import json
import re
import shutil
import sys
from collections import Counter

import pytest

from harness import DEPS, ROOT, exit_report, lacking, run, spillway

SCRIPT = ROOT / "tests/clients/python_callers.py"
VERSIONS = [f"3.{minor}" for minor in range(10, 15)] + ["3.13t", "3.14t"]  # "t" is free-threaded.
FUNCTIONS = ["plain", "größe_模型", "generator", "coroutine", "in_a_thread", "at_exit", "__del__"]
RECORDING = {"stacks": 32, "report": "r.json", "PYTHONWARNINGS": "ignore", "PYTHONPATH": ""}


def python(version):
    path = DEPS / f"python-{version}/bin/python"
    return path if path.exists() else lacking(f"CPython {version} could not be fetched")


def first_frames(folder):
    """By the bytes that each site holds."""
    shown = json.loads(spillway(folder, "show", "r.json", "--json", "--top=99").stdout)
    return {
        site["bytes_in_use"]: tuple(
            site["frames"][0][name] for name in ("file", "line", "function")
        )
        for site in shown["processes"][0]["sites"]["device"]
    }


@pytest.mark.clients
@pytest.mark.parametrize("version", VERSIONS)
def test_each_request_gets_its_file_line_and_function(version, tmp_path):
    script = shutil.copy(SCRIPT, tmp_path / "ein Skript é.py")
    assert run([python(version), script, "once"], tmp_path, **RECORDING).stderr == ""
    lines = SCRIPT.read_text().splitlines()
    expected = {2000 + cell: (f"<cell {cell}>", cell + 1, "<module>") for cell in range(3)}
    for size, function in enumerate(FUNCTIONS, 1001):
        (number,) = (at for at, line in enumerate(lines, 1) if line.endswith(f", {size})"))
        owner = "Late." * (function == "__del__" and version != "3.10")
        expected[size] = str(script), number, owner + function
    assert first_frames(tmp_path) == expected


def line_marked(word):
    lines = SCRIPT.read_text().splitlines()
    (number,) = (at for at, line in enumerate(lines, 1) if line.endswith(f"  # {word}"))
    return number


@pytest.mark.clients
@pytest.mark.parametrize("command", [*VERSIONS, "3.14t -X tlbc=0"])
def test_threads_that_run_the_same_warm_code_at_once_get_their_own_frames(command, tmp_path):
    version, *options = command.split()
    done = run([python(version), *options, SCRIPT, "together"], tmp_path, **RECORDING)
    assert (done.stdout, done.stderr) == ("no GIL\n" if version.endswith("t") else "GIL\n", "")
    report, requests = exit_report(tmp_path), Counter()
    for site in report["sites"]:
        frames = [report["frame_table"][index] for index in site["stack"]]
        calls = [(f["file"], f["line"], f["function"]) for f in frames if f.get("kind") == "python"]
        requests[tuple(calls[:2])] += site["requests"]

    for caller in ("at_exit", "__del__"):  # The script makes these two requests in every mode.
        (stack,) = (stack for stack in requests if stack[0][2].endswith(caller))
        del requests[stack]
    places = [("freed", "hot", 200), ("kept", "hot", 2), ("resumed", "handed_around", 1)]
    assert requests == {
        ((str(SCRIPT), line_marked(word), function), (f"<thread {n}>", n + 1, "<module>")): count
        for word, function, count in places
        for n in range(20)
    }


@pytest.mark.clients
@pytest.mark.parametrize("version", VERSIONS)
def test_threads_that_allocate_through_a_fork_and_the_shutdown_do_no_harm(version, tmp_path):
    for _ in range(4):
        done = run([python(version), SCRIPT, "stress"], tmp_path, PYTHONMALLOC="debug", **RECORDING)
        assert done.stderr == ""
    report = exit_report(tmp_path)
    assert report["devices"][0]["requests"] > 900
    assert "<new>" in {frame.get("file") for frame in report["frame_table"]}


BINDINGS = """\
from cuda.bindings import driver
driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
def load():
    driver.cuMemAlloc(5000)
load()
"""


@pytest.fixture
def bindings_script(tmp_path):
    (tmp_path / "job.py").write_text(BINDINGS)
    run([sys.executable, "job.py"], tmp_path, **RECORDING)
    return tmp_path / "job.py"


def test_through_cuda_bindings_the_first_row_is_the_scripts_line(bindings_script, tmp_path):
    assert first_frames(tmp_path) == {5000: (str(bindings_script), 5, "load")}
    shown = spillway(tmp_path, "show", "r.json").stdout
    assert re.search(r"job.py:5\n +driver.cuMemAlloc\(5000\)\n +from <module> at .*py:6\n\n", shown)
    bindings_script.write_text("\n" + BINDINGS)
    assert "def load" not in spillway(tmp_path, "show", "r.json").stdout  # It has changed since.


def test_all_frames_shows_them_woven_into_the_native_ones(bindings_script, tmp_path):
    stack = spillway(tmp_path, "export", "r.json", "--format=folded", "--all-frames").stdout
    assert re.search(
        r"_PyEval_EvalFrameDefault[^;]*;<module> at [^;]*;.*load at [^;]*;.*driver", stack
    )
    (site,) = exit_report(tmp_path)["sites"]
    assert all("kind" not in frame for frame in site["frames"])  # as scripts have always had them


@pytest.mark.clients
def test_an_unknown_version_gets_native_frames_and_one_line(tmp_path):
    """This CPython says that it is a later one."""
    home = python("3.12").parents[1]
    version = run([python("3.12"), "-V"], tmp_path).stdout.split()[1].encode()
    program, later = tmp_path / "python", version.replace(b"3.12", b"3.99")
    program.write_bytes(python("3.12").read_bytes().replace(version + b"\0", later + b"\0"))
    program.chmod(0o755)
    paths = {"PYTHONHOME": home, "LD_LIBRARY_PATH": f"{ROOT}/build/tests/sim:{home}/lib"}
    (line,) = run([program, SCRIPT, "once"], tmp_path, **paths, **RECORDING).stderr.splitlines()
    report = exit_report(tmp_path)
    assert "no frames of Python 3.99" in line and report["notes"] == [
        line.removeprefix("spillway: ")
    ]
    assert all(site["frames"] and "stack" not in site for site in report["sites"])
