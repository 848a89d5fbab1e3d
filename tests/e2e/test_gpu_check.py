"""The runner of `make gpu-check`, with the simulator standing where a GPU's driver would."""

import json
import sys

import pytest

from harness import ROOT, run

CHECK = [sys.executable, ROOT / "tests/gpu/check.py", "--results", "results.json"]


def check(folder, *arguments, status):
    done = run([*CHECK, *arguments], folder, status, preload=False, mib=8192, timeout=300)
    return done.stdout.splitlines()[-1], json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"devices": 0}, "no GPU"), ({"mib": 1024}, "the GPU has 1024 MiB free")],
)
def test_without_a_gpu_to_use_it_says_so_and_fails(options, complaint, tmp_path):
    done = run(CHECK, tmp_path, status=1, preload=False, **options)
    assert done.stderr.startswith(f"gpu-check: {complaint}") and not list(tmp_path.iterdir())


def test_it_records_each_outcome_and_what_was_seen(tmp_path):
    last_line, results = check(tmp_path, "--stage", "facts", status=0)
    assert last_line.startswith("gpu-check on Simulated GPU: 21 passed, 0 failed, 1 skipped")
    facts = {result["name"]: result for result in results["stages"]["facts"]}
    assert facts["test_fact[only_private_mappings_migrate]"]["seen"]["shared"] == 0
    (skipped,) = (result for result in facts.values() if result["outcome"] == "skipped")
    assert "UCX" in skipped["message"]


def test_it_runs_the_benchmark_on_the_installed_driver(tmp_path):
    _, results = check(tmp_path, "--stage", "bench", status=0)
    (result,) = results["stages"]["bench"]
    assert result["nanoseconds"]["Spillway, async"] and result["nanoseconds"]["Spillway, mapped"]
    assert result["nanoseconds"]["cudaMallocAsync"] and "installed driver" in result["table"][0]


def test_what_it_has_no_time_for_counts_as_failed(tmp_path):
    _, results = check(tmp_path, "--seconds", "0", "--stage", "end-to-end", status=1)
    assert results["passed"] == 0 and results["failed"] > 100
