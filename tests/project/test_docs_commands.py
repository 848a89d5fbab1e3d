"""Each command in the manual's `sh` blocks is run, here or by a test that this module names.

Those blocks show no output. test_docs.py runs the `console` blocks, which do.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from harness import (
    BUILD,
    PROGRAMS,
    ROOT,
    SAMPLES,
    GiB,
    environment,
    exit_report,
    lacking,
    run,
)
from reader import MANUAL, sh_commands_in

WITH_OPTIONS = "spillway run --device-limit 8G --report 'reports/rank-%r.json' -- ./program"
IN_A_CONTAINER = (
    'docker run --gpus all -v "$(spillway --prefix)":/opt/spillway:ro -v "$PWD":/work -w /work '
    "-e LD_PRELOAD=/opt/spillway/lib/libspillway.so IMAGE ./solver"
)
FACT = "the_driver_evicts_managed_memory_that_prefers_the_device"
ONE_FACT = f'make gpu-check GPU_CHECK="--fact {FACT}"'
# With the traces that each is seen to start on.
BENCHMARKS = {
    "make bench": ["generated_training"],
    'make bench BENCH="run.csv more/"': ["run", "other"],
    "make bench BENCH=--generated": ["generated_training"],
}
RUN_HERE = [WITH_OPTIONS, IN_A_CONTAINER, ONE_FACT, *BENCHMARKS]

# These take minutes, so they run only once. Each has the file that runs it, and the text there
# that does so.
FROM_A_CLONE = "tests/project/test_installing.py", """```", (ROOT / "README.md").read_text())[1]"""
REHEARSAL = "tests/project/test_gpu_check.py"
RUN_ELSEWHERE = {
    "python3 -m venv .venv && . .venv/bin/activate": FROM_A_CLONE,
    "pip install .": FROM_A_CLONE,
    "spillway doctor": FROM_A_CLONE,
    "make demo": (".ci/run", "\nmake demo\n"),
    "make test": (".ci/run", "\nmake test\n"),
    "make gpu-bundle": ("Makefile", "gpu_rehearsal,$(EXTRAS)),@$(MAKE) -s gpu-bundle"),
    "tar -xf gpu-bundle.tar.gz": (REHEARSAL, '["tar", "-xf", '),
    "make gpu-check GPU_RESULTS=/path/to/results": (REHEARSAL, '"gpu-check", f"GPU_RESULTS='),
}


def test_the_manual_has_exactly_the_commands_that_are_run():
    """If this fails, add the page's new command above, with a test that runs it."""
    in_the_manual = {command for page in MANUAL for command in sh_commands_in(page)}
    assert in_the_manual == {*RUN_HERE, *RUN_ELSEWHERE}


@pytest.mark.parametrize("command", RUN_ELSEWHERE)
def test_a_command_that_is_run_elsewhere_still_is(command):
    file, text = RUN_ELSEWHERE[command]
    whole = (ROOT / file).read_text()
    assert text in whole or text in " ".join(whole.split())


def test_the_commands_that_run_from_a_clone_come_first_in_the_readme():
    """test_installing.py runs only the README's first `sh` block."""
    expected = [command for command, where in RUN_ELSEWHERE.items() if where == FROM_A_CLONE]
    assert sh_commands_in(ROOT / "README.md")[: len(expected)] == expected


def variables_for(folder, **more):
    path = f"{folder}/bin:{BUILD}/bin:{os.path.dirname(sys.executable)}:/usr/bin:/bin"
    return {"preload": False, "PATH": path, "PYTHONPATH": "", "HOME": folder} | more


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def test_options_take_precedence_over_the_environment(tmp_path):
    write_program(tmp_path / "program", f"#!/bin/sh\nexec '{PROGRAMS}/solver' leak 8\n")
    variables = variables_for(tmp_path, mib=16384, device_limit="1G", OMPI_COMM_WORLD_RANK=3)
    run(["sh", "-c", WITH_OPTIONS], tmp_path, **variables)
    (device,) = json.loads((tmp_path / "reports/rank-3.json").read_text())["devices"]
    assert device["bytes_allowed"] == 8 * GiB


@pytest.mark.clients
def test_a_mounted_prefix_rescues_a_program_in_a_container(tmp_path):
    if not shutil.which("bwrap"):
        lacking("bubblewrap is not installed")
    stand_in = ROOT / "tests/support/docker_stand_in.py"
    write_program(tmp_path / "bin/docker", f"#!/bin/sh\nexec python3 '{stand_in}' \"$@\"\n")
    shutil.copy(PROGRAMS / "outgrow", tmp_path / "solver")
    done = run(["sh", "-c", IN_A_CONTAINER], tmp_path, **variables_for(tmp_path, mib=64))
    assert "every byte read back" in done.stdout
    assert exit_report(tmp_path)["devices"][0]["bytes_spilled_peak"] > 0


@pytest.fixture
def built_clone(tmp_path):
    """A clone that shares this one's programs. `make` runs its recipes there, but builds nothing.

    Returns the variables for a command in it.
    """
    for folder in "scripts", "tests", "build":
        (tmp_path / folder).mkdir()
        for entry in (ROOT / folder).iterdir():
            is_replaced = f"{folder}/{entry.name}" in ("scripts/setup", "tests/bench")
            if not is_replaced and entry.suffix != ".json":  # The demo's reports may be old.
                (tmp_path / folder / entry.name).symlink_to(entry)
    for name in "Makefile", "interpose", "pools", "report":
        (tmp_path / name).symlink_to(ROOT / name)
    # Through a link, the benchmark would find any recorded traces that lie beside the real clone.
    shutil.copytree(ROOT / "tests/bench", tmp_path / "tests/bench")
    write_program(tmp_path / "scripts/setup", "#!/bin/sh\n")
    return variables_for(tmp_path, MAKEFLAGS="MAKE=true")


def test_one_fact_can_be_checked_by_its_name(built_clone, tmp_path):
    results = tmp_path / "results"
    run(["sh", "-c", ONE_FACT], tmp_path, mib=8192, GPU_RESULTS=results, **built_clone)
    summary = json.loads((results / "summary.json").read_text())
    assert summary["gpu"]["name"] == "Simulated GPU"
    (result,) = summary["stages"]["evictions"]
    assert (result["name"], result["outcome"]) == (f"test_fact[{FACT}]", "passed")


@pytest.mark.clients
@pytest.mark.parametrize("command", BENCHMARKS)
def test_the_benchmark_starts_on_the_traces_that_it_is_given(command, built_clone, tmp_path):
    """It would go on for half an hour, so this stops it. test_bench.py runs a whole short one."""
    (tmp_path / "more").mkdir()
    for name in "run.csv", "more/other.csv":
        shutil.copy(SAMPLES / "trace.csv", tmp_path / name)
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "start_new_session": True}
    variables = environment(TMPDIR=tmp_path, **built_clone)
    with subprocess.Popen(
        ["sh", "-c", command], cwd=tmp_path, env=variables, text=True, **options
    ) as process:
        try:
            for trace in BENCHMARKS[command]:
                assert process.stderr.readline() == f"bench: {trace}\n"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
