"""`spillway.enable()` gives a running Python what the preload would have."""

import json
import sys

import pytest

from harness import BUILD, DEPS, MiB, exit_report, lacking, reports, run, verdict_in
from in_pytorch import python

ALLOCATE = """
import driver
cuda = driver.Cuda()
pointer = cuda.allocate(100 << 20)
"""
OUTGROW = """
kept = [torch.empty(20 << 20, dtype=torch.uint8, device="cuda") for _ in range(20)]
"""


def plain_python(folder, code, **options):
    return run([sys.executable, "-c", code], folder, **{"preload": False, "mib": 64} | options)


@pytest.mark.parametrize("preload", [False, True])
def test_the_settings_apply_and_a_second_call_is_harmless(preload, tmp_path):
    code = f"""
import pathlib, spillway
assert spillway.report() is None
assert spillway.enable(spill=False)
assert spillway.enable(spill="pinned", report=pathlib.Path("r.json"))
{ALLOCATE}
assert spillway.enable() and spillway.enable(spill="pinned", pool=None)
"""
    done = plain_python(tmp_path, code, preload=preload)
    assert "spills to host memory (pinned)" in done.stderr and "Warning" not in done.stderr
    assert reports(tmp_path)["r.json"]["devices"][0]["bytes_in_use_peak"] == 100 * MiB


def test_a_setting_that_comes_too_late_gets_a_warning(tmp_path):
    code = f"import spillway; spillway.enable(); {ALLOCATE}assert spillway.enable(pool='off')"
    assert "too late to change SPILLWAY_POOL." in plain_python(tmp_path, code).stderr


@pytest.mark.parametrize("setting", ["device_limit='much'", "devise_limit='1G'"])
def test_a_bad_setting_is_refused_and_changes_nothing(setting, tmp_path):
    code = f"""
import os, pytest, spillway
before = dict(os.environ)
with pytest.raises(ValueError, match="SPILLWAY_DEVI.E_LIMIT"):
    spillway.enable(spill="off", {setting})
assert os.environ == before and not hasattr(spillway.program.PROCESS, "spillway_report")
assert spillway.enable()
{ALLOCATE}"""
    assert "spills to host memory" in plain_python(tmp_path, code).stderr


def test_with_a_context_it_stays_off_and_says_what_to_do(tmp_path):
    code = """
import driver, spillway
cuda = driver.Cuda()
pointer = cuda.allocate(1 << 20)
assert spillway.enable() is False and spillway.report() is None
cuda.free(pointer)
assert "libspillway" not in open("/proc/self/maps").read()
"""
    done = plain_python(tmp_path, code)
    assert "restart the process or the notebook's kernel" in done.stderr and not reports(tmp_path)


@pytest.mark.parametrize(
    ("ending", "status", "ended_by"),
    [
        ("os._exit(3)", 3, "_exit"),
        ("os.execv('/bin/true', ['true'])", 0, "exec"),
        (
            "signal.signal(15, signal.SIG_DFL); os.kill(os.getpid(), 15); signal.pause()",
            -15,
            "SIGTERM",
        ),
    ],
)
def test_the_hooks_of_libc_work_as_under_the_preload(ending, status, ended_by, tmp_path):
    plain_python(
        tmp_path, f"import os, signal, spillway; spillway.enable(){ALLOCATE}{ending}", status=status
    )
    assert [each["ended_by"] for each in reports(tmp_path).values() if "ended_by" in each] == [
        ended_by
    ]


@pytest.mark.clients
@pytest.mark.parametrize(
    "start",
    [
        "spillway.enable(report='r.json'); import torch",
        "import torch; spillway.enable(report='r.json')",
        "import torch; torch.cuda.is_available(); torch.cuda.get_device_name(); "
        "spillway.enable(report='r.json')",
    ],
    ids=["before the import", "after the import", "after a query"],
)
def test_pytorch_spills_and_its_tensors_are_seen(start, tmp_path):
    done = python(tmp_path, "-c", f"import spillway; {start}{OUTGROW}")
    assert "spills to host memory" in done.stderr and "Warning" not in done.stderr
    assert exit_report(tmp_path)["devices"][0]["tensors"]["bytes_in_use_peak"] == 400 * MiB
    assert verdict_in(tmp_path)["bytes_needed"] == 400 * MiB


@pytest.mark.clients
def test_pytorchs_own_profiler_still_hears_of_each_tensor(tmp_path):
    code = """
import spillway, torch
spillway.enable()
with torch.autograd.profiler.profile(profile_memory=True) as profile:
    kept = torch.empty(1 << 20, dtype=torch.uint8)
print(sum(event.self_cpu_memory_usage for event in profile.function_events))
"""
    assert python(tmp_path, "-c", code).stdout == f"{MiB}\n"


@pytest.mark.clients
@pytest.mark.parametrize("runtime", ["11", "12", "13"])
def test_nvidias_runtime_gets_the_hooks_after_it_has_started(runtime, driver_path, tmp_path):
    """The runtime looks up the driver's calls before it finds that there is no GPU."""
    (path,) = (DEPS / f"runtime-{runtime}").rglob(f"libcudart.so.{runtime}*")
    code = f"""
import ctypes, json, spillway
driver, runtime = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("{path}")
runtime.cudaGetDeviceCount(ctypes.byref(ctypes.c_int()))

def copies_of_each_call():
    lines = open("/proc/self/maps").read().splitlines()
    last = max(at for at, line in enumerate(lines) if "libcudart" in line)
    words = set()
    for line in lines[last : last + 2]:  # The second is the anonymous rest of its static data.
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        words.update((ctypes.c_uint64 * ((end - start) // 8)).from_address(start))
    calls = driver["cuMemAlloc_v2"], driver["cuMemFree_v2"], driver["cuMemAllocAsync"]
    addresses = [ctypes.cast(call, ctypes.c_void_p).value for call in calls]
    return {{address: address in words for address in addresses}}

before = copies_of_each_call()
assert spillway.enable(report=False)
print(json.dumps([before, copies_of_each_call()]))
"""
    options = {"LD_LIBRARY_PATH": driver_path, "PYTHONPATH": BUILD / "lib/python"}
    before, after = json.loads(
        run([sys.executable, "-c", code], tmp_path, preload=False, **options).stdout
    )
    if not any(before.values()):
        lacking("the installed driver is too old for this runtime")
    assert all(after.values()) and not set(before) & set(after)
