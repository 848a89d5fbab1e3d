"""Hatchling's hook: builds the library into the wheel, and tags that for where it can load."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

OLDEST_GLIBC = 28


class LibraryHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit(
                "spillway: pip can't make an editable install; `make` gives build/bin/spillway"
            )
        if sys.platform != "linux":
            sys.exit("spillway: it runs only on Linux")
        self._folder = tempfile.TemporaryDirectory(prefix="spillway-")
        build = Path(self._folder.name)
        _make_library(self.root, build)
        for part in "lib", "include", "share":
            build_data["force_include"][str(build / part)] = f"spillway/{part}"
        build_data["shared_scripts"][str(build / "obj/launcher")] = "spillway"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag(build / 'lib/libspillway.so')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()


def _make_library(root: str, build: Path) -> None:
    """pip has fetched CUDA's headers, so scripts/setup finds them in place."""
    cuda = Path(str(distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13")))
    variables = {
        "CXXFLAGS": "-O2",
        "JOBS": str(len(os.sched_getaffinity(0))),
        **os.environ,
        "CUDA_HOME": str(cuda),
        "MAKEFLAGS": "",
    }
    command = ["make", f"-j{variables['JOBS']}", f"BUILD={build}", f"DEPS={build}/deps"]
    command += ["library", str(build / "obj/launcher")]
    try:
        status = subprocess.run(command, cwd=root, env=variables).returncode
    except FileNotFoundError:
        sys.exit("spillway: building it needs make and g++. Install them, or install a wheel.")
    if status != 0:
        sys.exit("spillway: the library didn't build; the lines above say why")


def platform_tag(library: Path) -> str:
    """It needs only the C library, so its newest symbol from there decides."""
    command = ["readelf", "--file-header", "--version-info", "--wide", str(library)]
    header, _, needs = subprocess.check_output(
        command, env=os.environ | {"LC_ALL": "C"}, text=True
    ).partition("Version needs section")
    glibc = max(OLDEST_GLIBC, *map(int, re.findall(r"GLIBC_2\.(\d+)", needs)))
    processor = "aarch64" if re.search(r"Machine: +AArch64", header) else "x86_64"
    return f"manylinux_2_{glibc}_{processor}"
