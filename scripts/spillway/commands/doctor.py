"""`spillway doctor`: says what works on this machine, and what to do next."""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path
from typing import Any

from ..analysis import symbols
from ..errors import CommandError
from ..installation import LIBRARY, VERSION
from ..render import as_json, terminal
from ..render.verdict_words import Finding
from ..text import counted, printable, size
from . import examination
from .examination import OLDEST_DRIVER, Failure, NoDriver
from .html import find_plotly

NO_DEVICE = 100
LONGEST_TIMEOUT = 1_000_000  # The kernel takes milliseconds in 31 bits.

ON_A_GPU = (
    "No GPU can be reached from here. Run `spillway doctor` again where the program will run: "
    "under `srun`, or in a container that has the GPU (docker --gpus all, apptainer --nv). "
    "`spillway show`, `diff`, `check`, `html`, `export` and `replay` work without one."
)
ASK_NVIDIA_SMI = (
    "Run nvidia-smi to see what is wrong. No CUDA program can run until the driver works."
)
# By the error that the driver starts with.
DRIVER_REMEDIES = {
    34: "This libcuda.so.1 is the CUDA toolkit's stub, not a real driver. Take its folder out of "
    "LD_LIBRARY_PATH.",
    802: "The GPUs aren't ready. On a machine with NVSwitch, start the fabric manager.",
    803: "The driver's library and its kernel module have different versions. Reboot if you have "
    "upgraded the driver, and take any other libcuda.so.1 out of LD_LIBRARY_PATH.",
    804: "This GPU can't use a forward-compatible driver. Take cuda-compat off the library path.",
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway doctor",
        description="Check the library, the settings, the driver and the kinds of host memory that "
        "each device can spill to, and suggest what to do next.",
        epilog="The exit status is 1 if something needs fixing. Having no GPU doesn't count as a "
        "failure.",
    )
    parser.add_argument(
        "--timeout",
        type=terminal.positive,
        default=60,
        metavar="SECONDS",
        help="Wait this long for the driver, and for each device (default: 60).",
    )
    terminal.add_json_option(parser)
    options = parser.parse_args(arguments)
    doctor = Doctor(min(options.timeout, LONGEST_TIMEOUT), is_quiet=options.json)
    doctor.say("Spillway", VERSION)
    library_works = doctor.check_library()
    devices = doctor.check_driver()
    for ordinal, (name, total) in enumerate(devices):
        doctor.say(f"Device {ordinal}", f"{name}, {size(total)}")
        if library_works:
            doctor.check_device(ordinal)

    steps = [*doctor.remedies, *doctor.hints]
    if devices and not doctor.remedies:
        steps.append("Run your program with: spillway run -- ./program")
    if options.json:
        described = [
            {"ordinal": at, "name": name, "bytes_total": total, "spills_to": doctor.tiers.get(at)}
            for at, (name, total) in enumerate(devices)
        ]
        as_json.print_document(
            {"ok": not doctor.remedies, "devices": described, "checks": doctor.checks}
            | {"remedies": doctor.remedies, "hints": doctor.hints}
        )
    else:
        terminal.paragraphs([Finding("Next:", list(dict.fromkeys(steps)))])
    if doctor.remedies:
        raise CommandError(status=1)


class Doctor:
    """Prints each finding as it comes. A remedy is for a fault, and a hint for what is optional."""

    def __init__(self, seconds: float, is_quiet: bool) -> None:
        self._seconds = seconds
        self._is_quiet = is_quiet
        self.checks: list[dict[str, str]] = []
        self.tiers: dict[int, str] = {}  # by device
        self.remedies: list[str] = []
        self.hints: list[str] = []

    def say(self, subject: str, result: str) -> None:
        """With no subject, it goes on from the line before."""
        self.checks.append(
            {"subject": subject.strip() or self.checks[-1]["subject"], "result": result}
        )
        if not self._is_quiet:
            print(f"{subject:<11}{printable(result)}", flush=True)

    def check_library(self) -> bool:
        try:
            found = examination.of_library(self._seconds)
        except (Failure, CommandError) as failure:
            self.say("Library", f"{LIBRARY} doesn't load: {failure}")
            self.remedies.append(
                "Install Spillway again. If you build it from source on this machine, it will "
                "match this processor and glibc."
            )
            return False
        self.say("Library", f"{LIBRARY} loads")
        self._check_settings(found["problems"])
        host = found["host"]
        who = "a process" if host["ranks"] == 1 else f"each of {counted(host['ranks'], 'rank')}"
        self.say(
            "Host", f"{size(host['bytes'])}, of which {who} may spill {size(host['spill_limit'])}"
        )
        self._check_reports(host["report"])
        self._check_stacks(host["frames"], host["why_slow"])
        if find_plotly() is None:
            self.hints.append("For `spillway html`, run: python3 -m pip install plotly")
        return True

    def _check_settings(self, problems: list[str]) -> None:
        ours = sorted(each for each in os.environ.items() if each[0].startswith("SPILLWAY_"))
        given = " ".join(f"{name}={value}" for name, value in ours if value.strip())
        self.say("Settings", given or "all at their defaults")
        self.remedies += [f"{problem}." for problem in problems]

    def _check_reports(self, report: str) -> None:
        if not report:
            self.say("Reports", "are off")
            return
        path = Path(report)
        is_stream = os.path.exists(path) and not path.is_file()
        place = path if is_stream else path.parent
        nearest = next(each for each in (place, *place.parents) if os.path.exists(each))
        if os.access(nearest, os.W_OK) and (is_stream or nearest.is_dir()):
            self.say("Reports", f"go to {place}")
        else:
            self.say("Reports", f"can't be written to {place}")
            self.remedies.append(
                "Set SPILLWAY_REPORT to a folder that you can write to, or to off."
            )

    def _check_stacks(self, frames: int, why_slow: str) -> None:
        if frames == 0:
            self.say("Stacks", "can't be recorded: the unwinder found no frame")
            return
        self.say("Stacks", f"can be recorded{f', but slowly, as {why_slow}' if why_slow else ''}")
        if why_slow:
            self.hints.append("To record stacks faster, install libunwind (Debian: libunwind8).")
        if not all(map(shutil.which, symbols.TOOLS)):
            self.hints.append("To see call sites by name and line, install binutils.")

    def check_driver(self) -> list[tuple[str, int]]:
        """Returns each device's name and size."""
        try:
            found = examination.of_driver(self._seconds)
        except NoDriver:
            self.say("Driver", "none: the loader finds no libcuda.so.1")
            self.hints.append(ON_A_GPU)
            return []
        except Failure as failure:
            self.say("Driver", f"doesn't work: {failure}")
            self.remedies.append(ASK_NVIDIA_SMI)
            return []
        version = found["version"]
        known = f", for CUDA {version // 1000}.{version % 1000 // 10}" if version else ""
        self.say("Driver", found["path"] + known)
        if 0 < version < OLDEST_DRIVER:
            self.remedies.append(
                "Update the driver: Spillway needs a driver for CUDA 11.8 or later."
            )
        if found["refusal"] or not found["devices"]:
            self._explain_lack_of_devices(*found["refusal"] or ("the driver lists none", NO_DEVICE))
            return []
        return list(found["devices"])

    def _explain_lack_of_devices(self, why: str, code: int) -> None:
        self.say("Devices", f"none: {why}")
        if code != NO_DEVICE:
            self.remedies.append(DRIVER_REMEDIES.get(code, ASK_NVIDIA_SMI))
            return
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            self.hints.append(f"CUDA_VISIBLE_DEVICES is '{visible}', which may hide the GPUs.")
        self.hints.append(ON_A_GPU)

    def check_device(self, ordinal: int) -> None:
        try:
            found = examination.of_device(ordinal, self._seconds)
        except Failure as failure:
            self.say("", f"can't be used: {failure}")
            self.remedies.append(
                f"See whether nvidia-smi shows device {ordinal} faulty, full or taken by another "
                "process. If the device looks fine, try again with nothing else in LD_PRELOAD."
            )
            return
        for tier in found["tiers"]:
            self.say(f"  {tier['name']}", _verdict_on(tier))
        for pool, obstacle in found["pools"].items():
            if obstacle:
                self.say("  pools", f"SPILLWAY_POOL={pool} doesn't work: {obstacle}")
        if found["spills_to"]:
            self.tiers[ordinal] = found["spills_to"]
            tier = found["spills_to"].replace("sam", "system-allocated")
            self.say("  spills", f"go to host memory ({tier}), and a test block read back intact")
            self._check_other_calls(found["others"])
            return
        self.say("  spills", f"are refused: {found['why_not']}")
        if os.environ.get("SPILLWAY_SPILL", "").strip().lower() == "off":
            return
        if all(tier["obstacle"] for tier in found["tiers"]):
            self.hints.append(f"Device {ordinal} can't spill. Pools and reports still work on it.")
        else:
            self.remedies.append(
                f"Device {ordinal} can spill to a kind of memory that is listed as working. Unset "
                "SPILLWAY_SPILL or set it to that kind, and check that SPILLWAY_SPILL_LIMIT and "
                "the host's free memory leave room to spill."
            )

    def _check_other_calls(self, obstacles: dict[str, str]) -> None:
        for call, obstacle in obstacles.items():
            self.say("", f"{call} " + (f"can't spill: {obstacle}" if obstacle else "spills too"))
        if obstacles["cuMemCreate"]:
            self.hints.append(
                "PyTorch's expandable segments, JAX and llama.cpp use cuMemCreate, which can spill "
                "only with a driver for CUDA 12.6 or later."
            )


def _verdict_on(tier: Any) -> str:
    if tier["obstacle"]:
        return f"doesn't work: {tier['obstacle'].removeprefix(tier['name'] + ': ')}"
    return (
        f"is used only if SPILLWAY_SPILL names it: {tier['unless_named']}"
        if tier["unless_named"]
        else "works"
    )
