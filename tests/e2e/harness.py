"""Runs programs on the simulator, with or without Spillway."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PROGRAMS = BUILD / "tests"
LIBRARY = BUILD / "lib" / "libspillway.so"
COMMAND = BUILD / "bin" / "spillway"

MiB = 1 << 20
GiB = 1 << 30


def environment(preload=True, **variables):
    """`mib=64` sets SIMCUDA_MIB, `pool="off"` sets SPILLWAY_POOL, and capitals stay as given."""
    result = {
        "PATH": os.environ["PATH"],
        "LD_LIBRARY_PATH": str(PROGRAMS / "sim"),
        "LD_PRELOAD": str(LIBRARY) if preload else "",
        "PYTHONPATH": str(Path(__file__).parent),
    }
    for name, value in variables.items():
        prefix = "SIMCUDA_" if name in ("mib", "devices", "features") else "SPILLWAY_"
        result[name if name.isupper() else prefix + name.upper()] = str(value)
    return {name: value for name, value in result.items() if value or name.startswith("S")}


def run(command, folder, status=0, stdin=b"", timeout=120, **variables):
    """Requires `status` unless it is None."""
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
    assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}{done.stderr}"
    return done


def command_for(program, *arguments):
    """A command that calls a test module's function as `program(Cuda(), *arguments)`."""
    module = program.__module__
    code = f"import driver, {module}; {module}.{program.__name__}(driver.Cuda(), *{arguments!r})"
    return [sys.executable, "-c", code]


def play(program, folder, *arguments, **options):
    """Runs such a function in a process of its own. It checks itself with `assert`."""
    return run(command_for(program, *arguments), folder, **options)


def reports(folder):
    return {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def exit_report(folder):
    (report,) = (each for each in reports(folder).values() if each["reason"] == "exit")
    return report
