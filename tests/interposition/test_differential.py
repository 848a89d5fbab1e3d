"""Random programs see the same bytes and error codes with Spillway as without it.

DIFFERENTIAL_CALLS sets the length of the long ones, DIFFERENTIAL_SEEDS the number of short ones,
and DIFFERENTIAL_SEED the first seed.
"""

import os
from collections import Counter

import pytest

from harness import PAGE_SOURCES, PROGRAMS, exit_report, run, warnings_in

CALLS = int(os.environ.get("DIFFERENTIAL_CALLS", 20_000))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", 1))

SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", 8))
FULL = 48  # MiB

SETTINGS = {
    "adaptive": {},
    "exclusive": {"pool": "exclusive"},
    "off": {"pool": "off"},
    "filled": {"fill": "poison"},
    "sam": {"spill": "sam", "device_limit": "5M"},
    "managed": {"spill": "managed", "device_limit": "5M"},
    "pinned": {"spill": "pinned", "device_limit": "5M"},
    "tuned": {"initial_pool_size": "6M", "release_threshold": "2M", "trace": "t.csv"},
    "deferred": {"free": "deferred"},
    "async": {"pool": "async"},
    "mapped": {"pool": "mapped"},
    "async-short": {"pool": "async", "spill": "sam", "device_limit": "7M", "free": "deferred"},
    "mapped-short": {"pool": "mapped", "spill": "managed", "device_limit": "7M"},
    "persistent": {"mode": "persistent"},
    "use": {"placement": "use", "spill": "managed", "device_limit": "9M"},
    "full": {"mib": FULL},
}


def is_short_of_memory(setup):
    return "spill" in SETTINGS[setup] or setup == "full"


def assert_same_transcript(folder, threads, setup, calls, seed=None, **options):
    """Returns the transcript."""
    spills = is_short_of_memory(setup)
    seed = SEED + list(SETTINGS).index(setup) if seed is None else seed
    allowed = ["may-spill"] * spills + ["may-defer"] * ("free" in SETTINGS[setup])
    allowed += ["may-lose"] * (setup == "pinned")
    allowed += ["never-exports"] * (SETTINGS[setup].get("pool") in PAGE_SOURCES)
    allowed += ["child-may-hang"] * ("TSAN_OPTIONS" in options)
    command = [PROGRAMS / "differential", threads, str(seed), str(calls), *allowed]
    machine = {"devices": 2, "mib": 8192, "timeout": 120 + calls // 500}
    alone = run(command, folder, preload=False, **machine).stdout.splitlines()
    done = run(command, folder, **machine | SETTINGS[setup] | options)
    for number, (expected, seen) in enumerate(zip(alone, done.stdout.splitlines())):
        assert seen == expected, f"call {number}, after {alone[max(number - 10, 0) : number]}"
    assert done.stdout.count("\n") == len(alone) > calls
    expected = "spills to", "out of memory", "map the whole handle", "has no effect on it"
    expected += "needs Spillway too", "can't export", "--placement use"
    assert [line for line in warnings_in(done) if not any(each in line for each in expected)] == []
    assert spills or not any(each["bytes_spilled_peak"] for each in exit_report(folder)["devices"])
    return alone


@pytest.mark.long_runs
@pytest.mark.parametrize("setup", SETTINGS)
@pytest.mark.parametrize("threads", ["turns", "company"])
def test_a_random_program_cannot_tell(threads, setup, tmp_path):
    transcript = assert_same_transcript(tmp_path, threads, setup, CALLS)
    met = Counter(tuple(line.split()[:2]) for line in transcript)
    for call in "cuMemAlloc_v2", "cuMemFree_v2":
        assert met[call, "0"] > CALLS / 100 and met[call, "1"] and met[call, "900"]
    for call in (
        "cuStreamEndCapture",
        "cuGraphLaunch",
        "cuMemFreeAsync",
        "cuCtxDestroy_v2",
        "cuMemUnmap",
        "cuMemPoolSetAccess",
        "cuLaunchKernel",
        "fork",
        "dlopen",
        "pthread_cancel",
    ):
        assert met[call, "0"]
    devices = exit_report(tmp_path)["devices"]
    for call in ["cuMemAlloc", "cuMemAllocAsync", "cuMemCreate"] * is_short_of_memory(setup):
        assert any(device["calls"][call]["bytes_spilled_peak"] for device in devices), call


def run_a_short_one(seed, folder, **options):
    threads, setup = ["turns", "company"][seed % 2], ["adaptive", "full"][seed // 2 % 2]
    assert_same_transcript(folder, threads, setup, 3000, 1000 + seed, **options)


@pytest.mark.parametrize("seed", range(SEED, SEED + SEEDS))
def test_nor_can_short_ones_under_default_settings(seed, tmp_path):
    run_a_short_one(seed, tmp_path)
