"""What the stages share: a real program must print the same with Spillway as without it."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile

import pytest

from harness import BUILD, ROOT, reports, run

# The interpreter that has the frameworks, and its own search path.
PYTHON = os.environ.get("GPU_CHECK_PYTHON", sys.executable)
OWN_PATH = {"PYTHONPATH": os.environ.get("GPU_CHECK_PYTHONPATH", "")}


def need_kernels():
    if hasattr(ctypes.CDLL("libcuda.so.1"), "simcuda_figure"):
        pytest.skip("the simulator runs no kernels")


def program(name):
    need_kernels()
    return (BUILD / "gpu" / name,)


@functools.cache
def is_installed(package):
    code = f"import importlib.util as it; exit(it.find_spec({package!r}) is None)"
    return subprocess.run([PYTHON, "-c", code], env=os.environ | OWN_PATH).returncode == 0


def python_job(script, *arguments, needs):
    for package in needs:
        if not is_installed(package):
            pytest.skip(f"{package} is not installed")
    return PYTHON, ROOT / "tests" / script, *arguments


@functools.cache
def output_alone(command):
    with tempfile.TemporaryDirectory() as folder:
        done = run(command, folder, status=None, preload=False, **OWN_PATH)
    if "error while loading shared libraries" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0 and done.stdout, f"it fails without Spillway: {done.stderr}"
    return done.stdout


def busiest_device(folder):
    at_exit = [report for report in reports(folder).values() if report["reason"] == "exit"]
    devices = [device for report in at_exit for device in report["devices"]]
    assert devices, "no request went through Spillway"
    return max(devices, key=lambda device: device["requests"])


def assert_same_output(command, folder, **options):
    """Returns the figures of the process that made the most requests."""
    expected = output_alone(command)
    assert run(command, folder, **OWN_PATH, **options).stdout == expected
    return busiest_device(folder)
