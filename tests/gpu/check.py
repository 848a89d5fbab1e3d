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

# The programs use managed memory, and asking for more of it than is free can hang a GPU.
LEAST_FREE_BYTES = 6 << 30

# In order of value, as a run may be cut off. Those that fill or measure the GPU have it alone.
PARALLEL = ["-n", str(min(os.cpu_count() or 1, 4))]
STAGES = {
    "spill": ["tests/gpu/test_host_facts.py", "tests/gpu/check_spilling.py"],
    "training": ["tests/gpu/check_training.py", *PARALLEL],
    "facts": ["tests/gpu/test_facts.py"],
    "timing": ["tests/gpu/check_times.py", "-k", "not benchmark"],
    "libraries": ["tests/gpu/check_libraries.py", *PARALLEL],
    "programs": ["tests/gpu/check_programs.py", *PARALLEL],
    "bench": ["tests/gpu/check_times.py::test_benchmark"],
    "end-to-end": ["tests/e2e", "-m", "any_driver", *PARALLEL],
}


def find_gpu() -> dict[str, Any]:
    """Describes the first device, or ends the program."""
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
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    call("cuDevicePrimaryCtxRelease_v2", 0)
    if free.value < LEAST_FREE_BYTES:
        sys.exit(f"gpu-check: the GPU has {free.value >> 20} MiB free, and the check needs 6 GiB")
    return {
        "name": name.value.decode(),
        "devices": count.value,
        "bytes_total": total.value,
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


def run_stage(name: str, results: Results, variables: dict[str, str]) -> None:
    print(f"gpu-check: {name}", flush=True)
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-p", "record", "--tb=line"]
    variables = variables | {"GPU_CHECK_STAGE": name, "GPU_CHECK_RESULTS": str(results.lines)}
    status = subprocess.run([*command, *STAGES[name]], cwd=ROOT, env=variables).returncode
    if status != 0 and all(
        each["outcome"] != "failed" for each in results.by_stage().get(name, [])
    ):
        failure = {"name": name, "outcome": "failed", "message": f"pytest gave {status}"}
        with results.lines.open("a") as file:
            print(json.dumps({"stage": name, **failure}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--find-gpu", action="store_true", help="only look for a GPU")
    parser.add_argument("--stage", action="append", choices=STAGES, help="run only these")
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
    variables = environment(results.start + arguments.seconds, arguments.python)
    for name in STAGES:
        if name in (arguments.stage or STAGES):
            results.summarise(finished=False)
            run_stage(name, results, variables)
    counts = results.summarise(finished=True)
    words = ", ".join(f"{number} {outcome}" for outcome, number in counts.items())
    print(f"gpu-check on {gpu['name']}: {words}; see {results.summary}")
    sys.exit(1 if counts["failed"] or not counts["passed"] else 0)


if __name__ == "__main__":
    main()
