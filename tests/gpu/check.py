"""`make gpu-check`: tests Spillway on the installed driver, and writes one file of results.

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
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 450

# The programs use managed memory, and asking for more of it than is free can hang a GPU.
LEAST_FREE_BYTES = 6 << 30

# The first three have the GPU to themselves, as they measure it.
PARALLEL = ["-n", str(min(os.cpu_count() or 1, 4))]
STAGES = {
    "facts": ["tests/gpu/test_facts.py"],
    "timing": ["tests/gpu/check_programs.py::test_timing"],
    "bench": ["tests/gpu/check_programs.py::test_benchmark"],
    "programs": ["tests/gpu/check_programs.py", "-k", "not timing and not benchmark", *PARALLEL],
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


def environment(deadline: float) -> dict[str, str]:
    def extended(variable: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [os.environ.get(variable), *map(str, folders)]))

    # cuBLAS and cuFFT may be a toolkit's, or have come with a Python package.
    wheels = [folder for each in sys.path for folder in Path(each).glob("nvidia/cu13/lib")]
    return {
        **{name: value for name, value in os.environ.items() if name != "CI"},
        "LD_LIBRARY_PATH": extended("LD_LIBRARY_PATH", Path("/usr/local/cuda/lib64"), *wheels),
        "PYTHONPATH": extended("PYTHONPATH", ROOT / "build/gpu/python"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TEST_INSTALLED_DRIVER_UNTIL": str(deadline),
    }


def result_of(case: ElementTree.Element) -> dict[str, Any]:
    result: dict[str, Any] = {"name": case.get("name"), "outcome": "passed"}
    for tag, outcome in {"skipped": "skipped", "failure": "failed", "error": "failed"}.items():
        if (node := case.find(tag)) is not None:
            result |= {"outcome": outcome, "message": node.get("message", "")[-2000:]}
    for figure in case.iter("property"):
        result[figure.attrib["name"]] = json.loads(figure.attrib["value"])
    return result


def run_stage(name: str, deadline: float) -> list[dict[str, Any]]:
    print(f"gpu-check: {name}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "tests.xml")
        options = ["-p", "xdist.plugin", "--tb=line", "-o", "junit_family=xunit1"]
        command = [sys.executable, "-m", "pytest", *options, f"--junitxml={listing}", *STAGES[name]]
        status = subprocess.run(command, cwd=ROOT, env=environment(deadline)).returncode
        cases = ElementTree.parse(listing).iter("testcase") if listing.exists() else []
        results = [result_of(case) for case in cases]
    if status != 0 and all(result["outcome"] != "failed" for result in results):
        results.append({"name": name, "outcome": "failed", "message": f"pytest gave {status}"})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--find-gpu", action="store_true", help="only look for a GPU")
    parser.add_argument("--stage", action="append", choices=STAGES, help="run only these")
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu-check.json")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="later tests fail unrun")
    arguments = parser.parse_args()
    start, gpu = time.time(), find_gpu()
    if arguments.find_gpu:
        return

    stages = {
        name: run_stage(name, start + arguments.seconds) for name in arguments.stage or STAGES
    }
    count = Counter(result["outcome"] for results in stages.values() for result in results)
    summary = {outcome: count[outcome] for outcome in ("passed", "failed", "skipped")}
    results = {
        "date": datetime.date.today().isoformat(),
        "host": platform.platform(),
        "gpu": gpu,
        "seconds": round(time.time() - start),
        **summary,
        "stages": stages,
    }
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    arguments.results.write_text(json.dumps(results, indent=1) + "\n")
    words = ", ".join(f"{number} {outcome}" for outcome, number in summary.items())
    print(f"gpu-check on {gpu['name']}: {words}; see {arguments.results}")
    sys.exit(1 if count["failed"] or not count["passed"] else 0)


if __name__ == "__main__":
    main()
