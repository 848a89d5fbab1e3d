"""`make gpu-check`, rehearsed from its bundle with the simulator in the place of a GPU."""

import json
import os
import signal
import subprocess
import sys

import pytest

from check import EVICTING_FACTS, STAGES, arguments_for
from check_spilling import hold_all_but
from harness import (
    BUILD,
    DEPS,
    PROGRAMS,
    ROOT,
    SAMPLES,
    GiB,
    MiB,
    command_for,
    environment,
    lacking,
    run,
    started,
    wait_until,
)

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
    [
        ({"devices": 0}, "no GPU"),
        ({"mib": 1024}, "the GPU has 1024 MiB free"),
        ({"mib": 1024, "devices": 2}, "GPU 0 has 1024 MiB free"),
    ],
)
def test_without_a_gpu_to_use_it_says_so_and_fails(options, complaint, tmp_path):
    done = run(CHECK, tmp_path, status=1, preload=False, **options)
    assert done.stderr.startswith(f"gpu-check: {complaint}") and not list(tmp_path.iterdir())


def test_the_bundle_runs_in_an_empty_folder_and_overcommits_nothing(tmp_path):
    if not (BUILD / "gpu/python").exists() or not (DEPS / "pytorch").exists():
        lacking("it needs `make gpu-programs`, and PyTorch")
    run([ROOT / "tests/gpu/pack", "bundle.tar.gz", SAMPLES / "trace.csv"], tmp_path, preload=False)
    assert (tmp_path / "bundle.tar.gz").stat().st_size < 50 * MiB
    (empty := tmp_path / "empty").mkdir()
    run(["tar", "-xf", "../bundle.tar.gz"], empty, preload=False)

    # It runs every stage, with all processes on one card. The simulator may be slower than a GPU.
    done = run(
        [
            "make",
            "gpu-check",
            f"GPU_RESULTS={tmp_path}/results",
            f"GPU_CHECK=--python={DEPS}/pytorch/bin/python --seconds=1500",
        ],
        empty,
        status=None,
        timeout=1600,
        LD_LIBRARY_PATH=f"{PROGRAMS}/pytorch:{PROGRAMS}/sim",
        PATH=f"{os.path.dirname(os.path.realpath(sys.executable))}:/usr/bin:/bin",
        SIMCUDA_NODE=tmp_path / "card",
        SIMCUDA_OVERCOMMIT_LOG=(overcommits := tmp_path / "overcommits"),
        **ON_A_BARE_MACHINE,
    )
    assert not overcommits.exists(), overcommits.read_text()
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads((tmp_path / "results/summary.json").read_text())
    assert f"on Simulated GPU: {summary['passed']} passed, 0 failed" in done.stdout
    assert list(summary["stages"]) == list(STAGES)
    excuses = "runs no kernels", "UCX", "the simulator's times", "only with --fact"
    for stage in "spill", "training", "facts", "timing", "bench":
        for result in summary["stages"][stage]:
            reason = result.get("message", "")
            assert result["outcome"] == "passed" or any(each in reason for each in excuses)
    outcomes = [each["outcome"] for each in summary["stages"]["end-to-end"]]
    assert outcomes.count("passed") > 5 * outcomes.count("skipped")
    results = results_in(tmp_path)
    for name in EVICTING_FACTS:
        assert f"--fact {name}" in results[f"test_fact[{name}]"]["message"]
    steps = results["test_fact[a_prefetch_to_the_host_makes_no_room]"]["seen"]
    assert [step["device"] for step in steps.values()] == [512, 0, 0, -512]
    assert results["test_fact[only_private_mappings_migrate]"]["seen"]["shared"] == 0
    losses = results["test_the_losses_are_those_of_a_roomy_device[train]"]["seen"]
    assert losses["alone"] == losses["spilled"]
    times = results["test_benchmark"]["nanoseconds"]
    assert times["Spillway, async"] and times["Spillway, mapped"] and times["cudaMallocAsync"]


def test_a_fact_that_forces_an_eviction_runs_when_it_is_named_and_alone(tmp_path):
    name = "the_driver_evicts_managed_memory_that_prefers_the_device"
    summary = check(tmp_path, f"--fact={name}", status=0, SIMCUDA_OVERCOMMIT_LOG=tmp_path / "log")
    assert (tmp_path / "log").read_text().startswith("an eviction: ")
    assert list(summary["stages"]) == ["evictions"]
    assert outcomes_in(tmp_path) == {f"test_fact[{name}]": "passed"}


def test_nothing_but_its_whole_name_runs_such_a_fact(tmp_path):
    done = run([*CHECK, "--fact=the_driver_evicts"], tmp_path, status=2, **ON_A_BARE_MACHINE)
    assert "invalid choice" in done.stderr and EVICTING_FACTS[0] in done.stderr

    picked = {"PYTEST_ADDOPTS": "-k evict", "GPU_CHECK_FACTS": " ".join(EVICTING_FACTS)}
    summary = check(tmp_path, "--stage=facts", status=1, **picked)
    assert (summary["passed"], summary["failed"]) == (0, 0)
    assert summary["skipped"] == len(EVICTING_FACTS)


def test_it_stops_when_another_process_has_filled_the_card(tmp_path):
    card = {"preload": False, "mib": 8192, "SIMCUDA_NODE": tmp_path / "card"}
    with started([*CHECK, "--stage=timing", "--stage=programs"], tmp_path, **card) as checking:
        assert checking.stdout.readline() == "gpu-check: timing\n"
        checking.send_signal(signal.SIGSTOP)
        with started(command_for(hold_all_but, GiB), tmp_path, **card) as neighbour:
            assert neighbour.stdout.readline() == "full\n"
            checking.send_signal(signal.SIGCONT)
            assert "gpu-check: programs" not in checking.communicate()[0]
    summary = json.loads((tmp_path / "results/summary.json").read_text())
    assert checking.returncode == 1 and not summary["finished"]
    assert list(summary["stages"]) == ["timing"]


@pytest.mark.parametrize(("gibibytes_free", "at_once"), [(6, "1"), (8, "2"), (80, "4")])
def test_only_as_many_tests_run_at_once_as_the_card_has_room_for(
    gibibytes_free, at_once, monkeypatch
):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    gpu = {"least_bytes_free": gibibytes_free << 30}
    assert arguments_for("libraries", gpu)[-2:] == ["-n", at_once]
    assert "-n" not in arguments_for("spill", gpu) + arguments_for("facts", gpu)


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
