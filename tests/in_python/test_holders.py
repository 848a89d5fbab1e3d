"""Spillway names the variables that keep tensors alive, from inside a program and from outside."""

import json
import os
import shutil
import sys

import pytest

from harness import BUILD, LIBRARY, MiB, play, reports, run, spillway, started, verdict_in
from in_pytorch import IN_PYTHON, PYTHON, python, variables_for
from page import opened
from server import serving
from test_python_frames import VERSIONS
from test_python_frames import python as cpython

PROGRAMS = ["attributes_and_containers", "hidden_places", "shared_storage", "autograd_graphs"]
PROGRAMS += ["the_last_traceback", "another_threads_variable", "none_of_the_programs_code_runs"]
PROGRAMS += ["an_argument_is_named_as_its_caller_keeps_it"]
PROGRAMS += ["graphs_are_not_read_during_a_backward_pass"]
PROGRAMS += ["nothing_is_kept_alive", "many_groups", "ten_million_objects"]

HOSTILE = "<img src=x onerror=alert(1)>\u202e\udc80"
LEAKING = f"""
import sys, torch, types
model = torch.nn.Linear(4096, 4096).cuda()
log = types.SimpleNamespace()
setattr(log, {HOSTILE!a} + "\\x1b[2J", kept := [])
del kept
for _ in range(int(sys.argv[1])):
    next(iter(vars(log).values())).append(torch.empty(4 << 20, dtype=torch.uint8, device="cuda"))
    model(torch.zeros(1, 4096).cuda())
"""


@pytest.mark.clients
def test_each_way_to_keep_a_tensor_gets_its_path(tmp_path):
    assert python(tmp_path, IN_PYTHON / "holding.py", *PROGRAMS).stdout.split() == PROGRAMS


@pytest.mark.clients
@pytest.mark.parametrize("version", VERSIONS)
def test_local_variables_are_read_without_a_trace_in_each_python(version, tmp_path):
    command = [cpython(version), IN_PYTHON / "any_python.py"]
    assert run(command, tmp_path, preload=False, PYTHONPATH=BUILD / "lib/python").stderr == ""


def without_a_framework(_cuda):
    import spillway

    assert spillway.holders() == [] and "torch" not in sys.modules
    for seconds in 0, "2", float("nan"):
        with pytest.raises(ValueError, match="seconds must be a number above 0"):
            spillway.holders(seconds)


def test_without_a_framework_there_are_none(tmp_path):
    play(without_a_framework, tmp_path)


@pytest.mark.clients
def test_a_leaking_jobs_reports_have_them_and_its_names_stay_text(browser, tmp_path):
    """Spillway's package isn't on the job's path."""
    python(tmp_path, "-c", LEAKING, "150", preload=True, report="r.json", PYTHONPATH="")
    first, last = (reports(tmp_path)[name]["holders"] for name in ("r.1.json", "r.json"))
    assert 150 * MiB < first[0]["bytes"] < 256 * MiB and last[0]["bytes"] > 0.75 * 600 * MiB
    assert [each["kind"] for each in last] == ["variable", "model"]
    assert [each["path"][:8] for each in verdict_in(tmp_path)["holders"]] == ["log.<img"]
    spelt_out = r"Holder: log.<img src=x onerror=alert(1)>\u202e\udc80\x1b[2J kept"
    shown = spillway(tmp_path, "show", "r.json").stdout
    assert spelt_out in shown and shown.isascii() and "\x1b" not in shown
    with opened(browser, tmp_path, "r.json") as page:
        assert spelt_out in page.locator("#verdict").inner_text()
        assert page.locator("#findings img").count() == 0


@pytest.mark.clients
@pytest.mark.parametrize(("steps", "stacks"), [(10, "auto"), (60, 0)])
def test_a_job_that_fits_or_has_stacks_off_is_never_searched(steps, stacks, tmp_path):
    code = LEAKING + "assert '_spillway_heap' not in sys.modules"
    python(tmp_path, "-c", code, str(steps), preload=True, report="r.json", stacks=stacks)
    assert "holders" not in reports(tmp_path)["r.json"]


@pytest.mark.clients
@pytest.mark.parametrize("is_another_users", [False, True])
def test_a_script_beside_a_copy_of_the_library_runs_only_with_its_owner(is_another_users, tmp_path):
    script = tmp_path / "python/spillway/heap/attach.py"
    script.parent.mkdir(parents=True)
    script.write_text("answer = '[]'")
    if is_another_users:
        if os.geteuid() != 0:
            pytest.skip("only root can give a file to another user")
        os.chown(script, 1, 1)
    python(
        tmp_path, "-c", LEAKING, "60", report="r.json", LD_PRELOAD=shutil.copy(LIBRARY, tmp_path)
    )
    assert reports(tmp_path)["r.json"].get("holders") == (None if is_another_users else [])


@pytest.mark.clients
def test_a_job_that_dies_of_a_refusal_is_not_blamed_for_its_own_traceback(tmp_path):
    code = "import torch\ndef load():\n    layers = []\n    while True:\n"
    code += "        layers.append(torch.nn.Linear(2048, 2048).cuda())\nload()"
    python(tmp_path, "-c", code, preload=True, report="r.json", spill="off", status=1)
    assert reports(tmp_path)["r.json"]["holders"][0]["path"].startswith("layers")
    assert "traceback" not in verdict_in(tmp_path)["advice"]


@pytest.mark.clients
@pytest.mark.parametrize("retry", ["    model = load()", "    pass\nmodel = load()"])
def test_a_retry_inside_an_except_block_is_told_to_leave_it_and_then_fits(retry, tmp_path):
    code = f"""
import torch
def load(*fault):
    model = torch.nn.Linear(7168, 7168, device="cuda")
    assert not fault
    return model
try:
    load("fault")
except AssertionError:
{retry}"""
    done = python(tmp_path, "-c", code, preload=True, report="r.json")
    is_inside = "pass" not in retry
    assert ("spills" in done.stderr) == is_inside
    assert ("after the `except` block" in (verdict_in(tmp_path)["advice"] or "")) == is_inside


@pytest.mark.clients
def test_snapshot_asks_an_idle_job(tmp_path):
    code = LEAKING + "print(flush=True); input()"
    options = variables_for(tmp_path) | {"preload": True, "report": "off"}
    with started([PYTHON, "-c", code, "30"], tmp_path, **options) as job:
        job.stdout.readline()
        spillway(tmp_path, "snapshot", str(job.pid), "-o", "without.json")
        assert (
            spillway(tmp_path, "snapshot", "--holders", str(job.pid), "-o", "r.json").stderr == ""
        )
        job.communicate("\n")
    assert job.returncode == 0 and "holders" not in reports(tmp_path)["without.json"]
    (process,) = json.loads(spillway(tmp_path, "show", "--json", "r.json").stdout)["processes"]
    assert (process["holders"][0]["bytes"], process["holders"][0]["tensors"]) == (120 * MiB, 30)
    assert "120.0 MiB       30  log." in spillway(tmp_path, "show", "r.json").stdout


def test_snapshot_says_why_a_job_has_none_and_still_gives_its_report(tmp_path):
    with serving(tmp_path, "tidy", 8, report="off") as server:
        done = spillway(tmp_path, "snapshot", "--holders", str(server.pid), "-o", "r.json")
    assert "has used neither PyTorch nor JAX" in done.stderr
    assert reports(tmp_path)["r.json"]["reason"] == "api"
