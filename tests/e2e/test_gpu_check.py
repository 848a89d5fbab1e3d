"""`make gpu-check`, rehearsed from its bundle with the simulator in the place of a GPU."""

import json
import os
import signal
import subprocess
import sys

import pytest

from harness import BUILD, DEPS, PROGRAMS, ROOT, SAMPLES, MiB, environment, lacking, run, wait_until

pytestmark = pytest.mark.gpu_rehearsal
CHECK = [sys.executable, ROOT / "tests/gpu/check.py", "--results", "results"]
ON_A_BARE_MACHINE = {"preload": False, "PYTHONPATH": "", "mib": 8192}


def results_in(folder):
    lines = (folder / "results/results.jsonl").read_text().splitlines()
    return {result["name"]: result for result in map(json.loads, lines)}


def outcomes_in(folder):
    return {name: result["outcome"] for name, result in results_in(folder).items()}


def check(folder, *arguments, status, **options):
    """Returns the summary."""
    run([*CHECK, *arguments], folder, status, timeout=300, **ON_A_BARE_MACHINE | options)
    return json.loads((folder / "results/summary.json").read_text())


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"devices": 0}, "no GPU"), ({"mib": 1024}, "the GPU has 1024 MiB free")],
)
def test_without_a_gpu_to_use_it_says_so_and_fails(options, complaint, tmp_path):
    done = run(CHECK, tmp_path, status=1, preload=False, **options)
    assert done.stderr.startswith(f"gpu-check: {complaint}") and not list(tmp_path.iterdir())


def test_the_bundle_runs_in_an_empty_folder(tmp_path):
    if not (BUILD / "gpu/python").exists() or not (DEPS / "pytorch").exists():
        lacking("it needs `make gpu-programs`, and PyTorch")
    run([ROOT / "tests/gpu/pack", "bundle.tar.gz", SAMPLES / "trace.csv"], tmp_path, preload=False)
    assert (tmp_path / "bundle.tar.gz").stat().st_size < 50 * MiB
    (empty := tmp_path / "empty").mkdir()
    run(["tar", "-xf", "../bundle.tar.gz"], empty, preload=False)

    # The stages that are left out below can at least be loaded from it.
    load = [sys.executable, "-m", "pytest", "--collect-only", "tests/e2e"]
    run([*load, *empty.glob("tests/gpu/check_*.py")], empty, **ON_A_BARE_MACHINE)

    stages = ["bench", "facts", "training", "spill"]
    arguments = [f"--python={DEPS}/pytorch/bin/python", *(f"--stage={name}" for name in stages)]
    done = run(
        [
            "make",
            "gpu-check",
            f"GPU_RESULTS={tmp_path}/results",
            f"GPU_CHECK={' '.join(arguments)}",
        ],
        empty,
        timeout=600,
        LD_LIBRARY_PATH=f"{PROGRAMS}/pytorch:{PROGRAMS}/sim",
        PATH=f"{os.path.dirname(os.path.realpath(sys.executable))}:/usr/bin:/bin",
        **ON_A_BARE_MACHINE,
    )
    assert "gpu-check on Simulated GPU: 39 passed, 0 failed, 6 skipped" in done.stdout
    results = results_in(tmp_path)
    assert list(dict.fromkeys(each["stage"] for each in results.values())) == stages[::-1]
    for result in results.values():
        reason = result.get("message", "")
        assert result["outcome"] == "passed" or "runs no kernels" in reason or "UCX" in reason
    assert results["test_fact[only_private_mappings_migrate]"]["seen"]["shared"] == 0
    losses = results["test_the_losses_are_those_of_a_roomy_device[train]"]["seen"]
    assert losses["alone"] == losses["spilled"]
    times = results["test_benchmark"]["nanoseconds"]
    assert times["Spillway, async"] and times["Spillway, mapped"] and times["cudaMallocAsync"]


def test_a_tier_that_is_claimed_and_fails_is_a_failure(tmp_path):
    check(tmp_path, "--stage=spill", status=1, features="sam,sam-refuses-cuMemsetD16Async")
    outcomes = outcomes_in(tmp_path)
    tiers = [
        outcomes[f"test_each_tier_that_the_device_claims_works[{tier}]"]
        for tier in ("sam", "managed", "pinned")
    ]
    assert tiers == ["failed", "skipped", "passed"]


def test_a_run_that_is_cut_off_keeps_what_it_had(tmp_path):
    lines, variables = tmp_path / "results/results.jsonl", environment(**ON_A_BARE_MACHINE)
    quiet = {"stdout": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(CHECK, cwd=tmp_path, env=variables, **quiet) as process:
        try:
            wait_until(lambda: lines.exists() and lines.read_text().count("\n") >= 2)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert list(outcomes_in(tmp_path).values())[:2] == ["passed", "passed"]
    summary = json.loads((tmp_path / "results/summary.json").read_text())
    assert summary["gpu"]["name"] == "Simulated GPU" and not summary["finished"]


def test_what_it_has_no_time_for_counts_as_failed(tmp_path):
    summary = check(tmp_path, "--seconds=0", "--stage=end-to-end", status=1)
    assert summary["passed"] == 0 and summary["failed"] > 100 and summary["finished"]


def test_the_results_may_be_named_as_one_file(tmp_path):
    run([*CHECK[:-1], "r.json", "--stage=timing"], tmp_path, status=1, **ON_A_BARE_MACHINE)
    outcomes = [
        each["outcome"]
        for each in json.loads((tmp_path / "r.json").read_text())["stages"]["timing"]
    ]
    assert set(outcomes) == {"skipped"}
