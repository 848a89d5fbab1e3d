"""`make gpu-check`: tests Spillway on the installed driver, and keeps each result as it comes.

It needs only Python's standard library and what `make gpu-programs` has left in build/.
"""

from __future__ import annotations

import argparse
import ctypes
import datetime
import json
import os
import platform
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 540

# The programs use managed memory, and asking for more of it than is free can hang a GPU. So the
# check needs this much free, and runs only as many tests at once as there is room for.
LEAST_FREE_BYTES = 6 << 30
BYTES_FOR_A_TEST = 4 << 30

# These overcommit managed memory or force its eviction, so each runs only when it is named.
EVICTIONS = "tests/gpu/test_eviction_facts.py"
EVICTING_FACTS = [
    "the_driver_evicts_managed_memory_that_prefers_the_device",
    "eviction_takes_unused_then_discarded_then_the_longest_resident",
    "eviction_crosses_processes",
    "a_discarded_page_is_evicted_without_a_copy",
    "an_evicted_page_faults_back_only_if_it_prefers_the_device",
    "a_prefetch_evicts_managed_memory_and_never_plain_memory",
    "under_ats_an_allocation_does_not_evict_pageable_memory",
]

# In order of value, as a run may be cut off. The evicting facts skip here, saying how to run them.
# Merely collecting tests/unit runs a program that `make gpu-check` doesn't build.
STAGES = {
    "spill": ["tests/gpu/test_host_facts.py", "tests/gpu/check_spilling.py"],
    "training": ["tests/gpu/check_training.py"],
    "facts": ["tests/gpu/test_managed_facts.py", "tests/gpu/test_facts.py", EVICTIONS],
    "timing": ["tests/gpu/check_times.py", "-k", "not benchmark"],
    "libraries": ["tests/gpu/check_libraries.py"],
    "programs": ["tests/gpu/check_programs.py"],
    "bench": ["tests/gpu/check_times.py::test_benchmark"],
    "end-to-end": ["tests", "--ignore=tests/unit", "-m", "any_driver"],
}

# The other stages fill or measure the GPU, so their tests have it alone.
PARALLEL_STAGES = ["training", "libraries", "programs", "end-to-end"]


def find_gpu() -> dict[str, Any]:
    """Describes the first device, or ends the program. Some tests use the other devices too."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("gpu-check: no GPU: NVIDIA's driver library, libcuda.so.1, is not installed")

    def call(name: str, *arguments: Any) -> None:
        if result := getattr(driver, name)(*arguments):
            sys.exit(f"gpu-check: no GPU that can be used: {name} gave error {result}")

    name, context = ctypes.create_string_buffer(256), ctypes.c_void_p()
    version, count, free, total = (ctypes.c_size_t() for _ in range(4))
    call("cuInit", 0)
    call("cuDriverGetVersion", ctypes.byref(version))
    call("cuDeviceGetCount", ctypes.byref(count))
    call("cuDeviceGetName", name, len(name), 0)
    sizes = []
    for device in range(count.value):
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        call("cuDevicePrimaryCtxRelease_v2", device)
        sizes.append((free.value, total.value))
        if free.value < LEAST_FREE_BYTES:
            which = "the GPU" if count.value == 1 else f"GPU {device}"
            remedy = "" if count.value == 1 else "; CUDA_VISIBLE_DEVICES can leave that GPU out"
            shortage = f"{which} has {free.value >> 20} MiB free, and the check needs 6 GiB"
            sys.exit(f"gpu-check: {shortage}{remedy}")
    return {
        "name": name.value.decode(),
        "devices": count.value,
        "bytes_total": sizes[0][1],
        "least_bytes_free": min(sizes)[0],
        "cuda_version": version.value,
    }


def environment(deadline: float, python: str) -> dict[str, str]:
    def extended(variable: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [os.environ.get(variable), *map(str, folders)]))

    # cuBLAS and cuFFT may be a toolkit's, or have come with a Python package.
    wheels = [folder for each in sys.path for folder in Path(each).glob("nvidia/cu13/lib")]
    return {
        **{name: value for name, value in os.environ.items() if name != "CI"},
        "LD_LIBRARY_PATH": extended("LD_LIBRARY_PATH", Path("/usr/local/cuda/lib64"), *wheels),
        "PYTHONPATH": extended("PYTHONPATH", ROOT / "build/gpu/python", ROOT / "tests/gpu"),
        "GPU_CHECK_PYTHON": python,
        "GPU_CHECK_PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "GPU_CHECK_FACTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TEST_INSTALLED_DRIVER_UNTIL": str(deadline),
    }


class Results:
    """Lines that grow with each test, and a summary that is rewritten after each stage."""

    def __init__(self, place: Path, gpu: dict[str, Any]) -> None:
        is_file = place.suffix == ".json"
        self.summary = (place if is_file else place / "summary.json").resolve()
        self.lines = (place.with_suffix(".jsonl") if is_file else place / "results.jsonl").resolve()
        self.start, self.gpu = time.time(), gpu
        self.lines.parent.mkdir(parents=True, exist_ok=True)
        self.lines.write_text("")

    def by_stage(self) -> dict[str, list[dict[str, Any]]]:
        stages: dict[str, list[dict[str, Any]]] = {}
        for result in map(json.loads, self.lines.read_text().splitlines()):
            stages.setdefault(result.pop("stage"), []).append(result)
        return stages

    def summarise(self, finished: bool) -> dict[str, int]:
        stages = self.by_stage()
        count = Counter(result["outcome"] for results in stages.values() for result in results)
        counts = {outcome: count[outcome] for outcome in ("passed", "failed", "skipped")}
        summary = {
            "date": datetime.date.today().isoformat(),
            "host": platform.platform(),
            "gpu": self.gpu,
            "seconds": round(time.time() - self.start),
            "finished": finished,
            **counts,
            "stages": stages,
        }
        self.summary.write_text(json.dumps(summary, indent=1) + "\n")
        return counts


def arguments_for(stage: str, gpu: dict[str, Any]) -> list[str]:
    """The stage's arguments for pytest."""
    at_once = min(os.cpu_count() or 1, 4, gpu["least_bytes_free"] // BYTES_FOR_A_TEST)
    return STAGES[stage] + (["-n", str(at_once)] if stage in PARALLEL_STAGES else [])


def run_stage(name: str, tests: list[str], results: Results, variables: dict[str, str]) -> None:
    print(f"gpu-check: {name}", flush=True)
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-p", "record", "--tb=line"]
    variables = variables | {"GPU_CHECK_STAGE": name, "GPU_CHECK_RESULTS": str(results.lines)}
    status = subprocess.run([*command, *tests], cwd=ROOT, env=variables).returncode
    if status != 0 and all(
        each["outcome"] != "failed" for each in results.by_stage().get(name, [])
    ):
        failure = {"name": name, "outcome": "failed", "message": f"pytest gave {status}"}
        with results.lines.open("a") as file:
            print(json.dumps({"stage": name, **failure}), file=file)
    results.summarise(finished=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--find-gpu", action="store_true", help="only look for a GPU")
    parser.add_argument("--stage", action="append", choices=STAGES, help="run only these")
    parser.add_argument(
        "--fact",
        action="append",
        choices=EVICTING_FACTS,
        metavar="NAME",
        help="run this fact, which could hang the GPU, and no stage but those named: %(choices)s",
    )
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu-check", help="a folder")
    parser.add_argument("--python", default=sys.executable, help="the one with the frameworks")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="later tests fail unrun")
    arguments = parser.parse_args()
    gpu = find_gpu()
    if arguments.find_gpu:
        return

    try:
        results = Results(arguments.results, gpu)
    except OSError as error:
        sys.exit(f"gpu-check: can't write to {arguments.results}: {error.strerror}")
    results.summarise(finished=False)
    variables = environment(results.start + arguments.seconds, arguments.python)
    for name in STAGES:
        if name in (arguments.stage or ([] if arguments.fact else STAGES)):
            # Another process may have taken memory since the last look.
            run_stage(name, arguments_for(name, find_gpu()), results, variables)
    if arguments.fact:  # These come last, so that a hang costs no other result.
        tests = [f"{EVICTIONS}::test_fact[{name}]" for name in arguments.fact]
        named = {"GPU_CHECK_FACTS": " ".join(arguments.fact)}
        run_stage("evictions", tests, results, variables | named)
    counts = results.summarise(finished=True)
    words = ", ".join(f"{number} {outcome}" for outcome, number in counts.items())
    print(f"gpu-check on {gpu['name']}: {words}; see {results.summary}")
    sys.exit(1 if counts["failed"] or not counts["passed"] else 0)


if __name__ == "__main__":
    main()
