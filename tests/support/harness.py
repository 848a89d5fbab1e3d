"""Runs programs with or without Spillway: on the simulator, or for `make gpu-check` on a GPU."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from driver import SKIPPED

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
DEPS = BUILD / "deps"
VARIANTS = BUILD / "variants"
PROGRAMS = BUILD / "tests"
LIBRARY = BUILD / "lib" / "libspillway.so"
COMMAND = BUILD / "bin" / "spillway"
SAMPLES = ROOT / "tests" / "samples"

MiB = 1 << 20
GiB = 1 << 30
SIZES = [1000, 3 * MiB, 20 * MiB]  # one for each of the pools by size
PATIENCE = 40  # Seconds. It only keeps a failing test from hanging.

# `make gpu-check` sets this to the time by which it must have finished.
DEADLINE = os.environ.get("TEST_INSTALLED_DRIVER_UNTIL")
ON_INSTALLED_DRIVER = DEADLINE is not None

# Each way in which a request can be served. Programs that keep CUDA's rules pass under all.
SETUPS = {
    "alone": {"preload": False},
    "adaptive": {},
    "cuda11": {"LD_LIBRARY_PATH": PROGRAMS / "sim-cuda11"},
    "exclusive": {"pool": "exclusive"},
    "off": {"pool": "off"},
    "async": {"pool": "async"},
    "mapped": {"pool": "mapped"},
    "persistent": {"mode": "persistent"},
    "deferred": {"free": "deferred"},
    "initial": {"initial_pool_size": "256M"},
    "use": {"placement": "use"},
    "sam": {"spill": "sam", "device_limit": 0},
    "managed": {"spill": "managed", "device_limit": 0},
    "pinned": {"spill": "pinned", "device_limit": 0},
}
POOL_SETTINGS = ["adaptive", "exclusive", "off", "async", "mapped"]
TIERS = ["sam", "managed", "pinned"]
PAGE_SOURCES = ["async", "mapped"]
EXPORTABLE = [name for name in SETUPS if name not in [*TIERS, *PAGE_SOURCES, "use"]]


def lacking(reason):
    """CI installs everything, so there a test never skips for want of a program."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def environment(preload=True, **variables):
    """`mib=64` sets SIMCUDA_MIB, `pool="off"` sets SPILLWAY_POOL, and capitals stay as given."""
    result = {
        "PATH": os.environ["PATH"],
        "LD_LIBRARY_PATH": str(PROGRAMS / "sim"),
        "LD_PRELOAD": str(LIBRARY) if preload else "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    if ON_INSTALLED_DRIVER:
        if {"mib", "features", "LD_LIBRARY_PATH"} & set(variables):
            pytest.skip("it needs the simulator")
        inherited = {name: value for name, value in os.environ.items() if "SPILLWAY_" not in name}
        result = inherited | result | {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    for name, value in variables.items():
        prefix = "SIMCUDA_" if name in ("mib", "devices", "features") else "SPILLWAY_"
        result[name if name.isupper() else prefix + name.upper()] = str(value)
    return {name: value for name, value in result.items() if value or name.startswith("S")}


def run(command, folder, status=0, stdin=b"", timeout=120, **variables):
    """Requires `status` unless it is None."""
    if ON_INSTALLED_DRIVER and (timeout := min(timeout, float(DEADLINE) - time.time())) <= 0:
        pytest.fail("there was no time left to run it", pytrace=False)
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment(**variables),
        input=stdin,
        capture_output=True,
        timeout=timeout,
    )
    done.stdout = done.stdout.decode(errors="replace")
    done.stderr = done.stderr.decode(errors="replace")
    # Spillway says the second only of a tier that the device doesn't claim. One that fails, fails.
    if ON_INSTALLED_DRIVER and (done.returncode == SKIPPED or "can't spill (" in done.stderr):
        pytest.skip(done.stderr)
    assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}{done.stderr}"
    return done


def command_for(program, *arguments):
    """A command that calls a test module's function as `program(Cuda(), *arguments)`."""
    return _command_calling(program, f"driver.Cuda(), *{arguments!r}")


def command_without_cuda(program, *arguments):
    """A command that calls it as `program(*arguments)`, with no driver loaded yet."""
    return _command_calling(program, f"*{arguments!r}")


def _command_calling(program, arguments):
    module = program.__module__
    code = f"import lazy_pytest, driver, {module}; {module}.{program.__name__}({arguments})"
    return [sys.executable, "-c", code]


def play(program, folder, *arguments, **options):
    """Runs such a function in a process of its own. It checks itself with `assert`."""
    return run(command_for(program, *arguments), folder, **options)


def finds_a_driver(search_path, folder):
    load = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    return run(load, folder, None, preload=False, LD_LIBRARY_PATH=search_path).returncode == 0


def real_driver_path(folder):
    """An LD_LIBRARY_PATH under which libcuda.so.1 is NVIDIA's."""
    fetched = DEPS / "driver" / "cuda-compat"
    path = fetched if fetched.exists() else os.environ.get("LD_LIBRARY_PATH", "")
    if not finds_a_driver(path, folder):
        lacking("NVIDIA's libcuda.so.1 is not installed, and conda could not fetch it")
    return path


def live_through(case, folder, **options):
    return run([PROGRAMS / "lifecycle", case], folder, **options)


def spillway(folder, *arguments, command=COMMAND, **options):
    # Not through PATH, where `python3` may be a script that changes the environment.
    return run([sys.executable, command, *arguments], folder, preload=False, **options)


def verdict_in(folder, report="r.json"):
    (process,) = json.loads(spillway(folder, "show", "--json", report).stdout)["processes"]
    return process["verdict"]


@contextlib.contextmanager
def started(command, folder, **variables):
    """A process that takes lines on stdin and answers on stdout. It is killed if a test fails."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, cwd=folder, env=environment(**variables), **pipes) as process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def wait_for(report):
    wait_until(report.exists)
    return json.loads(report.read_text())


def warnings_in(done):
    """The lines on stderr, less those that go on to explain a shortage."""
    return [line for line in done.stderr.splitlines() if not line.startswith("spillway:   ")]


def reasons_in(folder):
    return sorted(report["reason"] for report in reports(folder).values())


def reports(folder):
    return {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def exit_report(folder):
    (report,) = (each for each in reports(folder).values() if each["reason"] == "exit")
    return report
