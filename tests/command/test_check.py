"""`spillway check`, as a gate in CI."""

import json
import re
import signal

import pytest

from callers import CUPY, Caller
from harness import SAMPLES, MiB, play, run, spillway
from server import serving
from solver import SOLVER, place, run_ranks


def check(folder, *arguments, status=0):
    done = spillway(folder, "check", *arguments, status=status)
    return done.stderr if status == 2 else done.stdout


def test_it_fails_the_leaking_server_at_sigterm_and_passes_the_tidy_one(tmp_path):
    for kind in "leak", "tidy":
        with serving(tmp_path, kind, 8, stacks=16, report=f"{kind}/r.json"):
            pass
    assert check(tmp_path, "tidy", "--max-leaked=0").startswith("Passed")
    said = check(tmp_path, "leak", "--max-leaked=10M", status=1)
    assert "108.0 MiB of memory on device 0 leaked, which exceeds the budget of 10.0 MiB" in said
    assert "10.0 MiB from --max-leaked." in said
    assert re.search(f"The largest part is from {place('handle_request', 'server')}", said)
    check(tmp_path, "leak", status=1)
    check(tmp_path, "leak", "--max-leaked=108M")

    document = json.loads(
        check(tmp_path, "leak", "--json", "--max-peak=1G", "--max-leaked=0", status=1)
    )
    (breach,) = document["breaches"]
    assert (document["ok"], breach["measure"], breach["bytes"]) == (False, "leaked", 108 * MiB)
    assert breach["frames"][0]["function"].startswith("handle_request")


def test_each_budget_holds_to_the_byte(tmp_path):
    run([SOLVER, "leak", "8"], tmp_path, mib=100, stacks=8, report="r.json")
    device = json.loads((tmp_path / "r.json").read_text())["devices"][0]
    for option, field in ("peak", "in_use_peak"), ("leaked", "leaked"), ("spilled", "spilled_peak"):
        check(tmp_path, ".", f"--max-{option}={device[f'bytes_{field}']}")
        said = check(tmp_path, ".", f"--max-{option}={device[f'bytes_{field}'] - 1}", status=1)
        assert f"from --max-{option}." in said and "solver.cpp" in said


def test_a_baseline_sets_the_budgets_that_are_not_given(tmp_path):
    run_ranks(tmp_path, [800, 832, 880])  # They leak 25, 26 and 27.5 MiB.
    check(tmp_path, "r1.json", "--baseline=r0.json")
    assert "from --baseline" in check(tmp_path, "r2.json", "--baseline=r0.json", status=1)
    check(tmp_path, "r2.json", "--baseline=r0.json", "--tolerance=10%")
    check(tmp_path, "r2.json", "--baseline=r0.json", "--max-leaked=28M")
    check(tmp_path, "r1.json", "--baseline=r0.json", "--tolerance=0", status=1)


def test_what_is_missing_fails(tmp_path):
    assert "No such file" in check(tmp_path, "absent", status=2)
    (tmp_path / "package.json").write_text("{}")
    assert "no report in this folder" in check(tmp_path, ".", status=2)
    assert "isn't a size" in check(tmp_path, ".", "--max-peak=lots", status=2)

    run_ranks(tmp_path, [7] * 7, WORLD_SIZE=8)
    assert "no report of rank 7;" in check(tmp_path, ".", status=2)
    check(tmp_path, ".", "--allow-missing-ranks")
    (tmp_path / "bad.json").write_bytes((SAMPLES / "report-format-1.json").read_bytes()[:999])
    assert "cut short" in check(tmp_path, ".", "--allow-missing-ranks", status=2)


def test_a_process_that_was_killed_cannot_pass_for_leaks(tmp_path):
    with serving(tmp_path, "leak", 300, mib=256) as process:
        process.send_signal(signal.SIGKILL)
    assert "before the process ended" in check(tmp_path, ".", status=2)
    check(tmp_path, ".", "--max-spilled=0", status=1)


def keep_a_cache_and_leak_beside_it(cuda, ending):
    assert Caller(cuda, CUPY).refusals_of(50 * MiB) == 0
    cuda.allocate(MiB)
    if ending:
        signal.raise_signal(ending)


@pytest.mark.parametrize("ending", [0, signal.SIGTERM.value])
def test_a_frameworks_cache_is_no_leak(ending, tmp_path):
    play(keep_a_cache_and_leak_beside_it, tmp_path, ending, stacks=8, status=-ending)
    check(tmp_path, ".", "--max-leaked=1M")
    assert "1.0 MiB of memory" in check(tmp_path, ".", status=1)
