"""NVIDIA's own runtimes, on NVIDIA's own driver library, are handed Spillway's calls."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import DEPS, LIBRARY, PROGRAMS, lacking, run
from test_symbols import hide_that_it_is_a_driver

pytestmark = pytest.mark.clients

CALLS = {"cuMemAlloc_v2", "cuMemAllocPitch_v2", "cuMemFree_v2"}
VERSIONS = [2000, 3010, 3020, 4010, 7000, 10000, *range(11000, 11090, 10), *range(12000, 12100, 10)]
VERSIONS += [13000, 13010, 13020]

# The old 32-bit ABI, which no runtime has used since CUDA 3.2.
LEFT_TO_THE_DRIVER = {
    *("cuMemAlloc", "cuMemAllocPitch", "cuMemFree", "cuMemGetInfo", "cuMemGetAddressRange"),
    *("cuDeviceTotalMem", "cuCtxCreate", "cuModuleGetGlobal", "cuArrayCreate", "cuArray3DCreate"),
    *("cuMemAllocHost", "cuMemcpy2DUnaligned"),
    *(
        f"cuMemcpy{ends}{form}"
        for ends in ("HtoD", "DtoH", "DtoD", "2D", "3D")
        for form in ("", "Async")
    ),
    *(f"cuMemsetD{shape}{bits}" for shape in ("", "2D") for bits in (8, 16, 32)),
}


def calls_held(command, folder, **options):
    """Each call that the runtime holds the address of, with the file that the address lies in."""
    done = run(command, folder, report="off", **options)
    assert done.stderr == ""
    lines = (line.split(" ", 1) for line in done.stdout.splitlines())
    return {(call, Path(file).name) for call, file in lines}


@pytest.mark.parametrize("runtime", ["static", "11", "12", "13"])
def test_the_runtime_receives_the_hooks(runtime, driver_path, tmp_path):
    command = [PROGRAMS / "real_runtime"]
    if runtime != "static":
        (shared,) = (DEPS / f"runtime-{runtime}").rglob(f"libcudart.so.{runtime}*")
        command.append(shared)
    alone = calls_held(command, tmp_path, preload=False, LD_LIBRARY_PATH=driver_path)
    if not alone:
        lacking("the installed driver is too old for this runtime")
    assert alone == {(call, "libcuda.so.1") for call in CALLS}
    hooked = calls_held(command, tmp_path, LD_LIBRARY_PATH=driver_path)
    assert hooked == {(call, LIBRARY.name) for call in CALLS}


@pytest.mark.parametrize("is_forwarded", [False, True])
def test_every_version_of_a_call_gets_its_own_hook_or_none(is_forwarded, driver_path, tmp_path):
    """Behind a forwarder the addresses tell nothing, so the name and the version have to."""
    exports = run(["nm", "-Dj", "--defined-only", LIBRARY], tmp_path, preload=False).stdout.split()
    hooks = {name.partition("@")[0] for name in exports if name.startswith("cu")}
    code = f"""
import ctypes
look_up, dladdr = ctypes.CDLL('libcuda.so.1').cuGetProcAddress, ctypes.CDLL(None).dladdr
for name in {sorted({name.split("_")[0] for name in hooks})}:
    for version in {VERSIONS}:
        for flags in 0, 1, 2:
            address, info = ctypes.c_void_p(), (ctypes.c_char_p * 4)()
            look_up(name.encode(), ctypes.byref(address), version, ctypes.c_uint64(flags))
            dladdr(address, info)
            print((info[2] or b'none').decode(), b'spillway' in (info[0] or b''))
"""
    command = [sys.executable, "-c", code]
    alone = run(command, tmp_path, preload=False, LD_LIBRARY_PATH=driver_path).stdout.split()[::2]
    options = {"LD_LIBRARY_PATH": driver_path}
    if is_forwarded:
        find = "import ctypes; ctypes.CDLL('libcuda.so.1'); print(open('/proc/self/maps').read())"
        maps = run([sys.executable, "-c", find], tmp_path, preload=False, **options).stdout
        real = Path(re.search(r"/.*/libcuda\.so.*", maps)[0])
        hide_that_it_is_a_driver(real, tmp_path / "libbackend.so")
        shutil.copy(PROGRAMS / "liblazy_stubs.so", tmp_path / "libcuda.so.1")
        options = {"LD_LIBRARY_PATH": tmp_path, "DRIVER_BEHIND": tmp_path / "libbackend.so"}
    done = run(command, tmp_path, **options)
    assert {"cuMemAlloc", "cuMemAlloc_v2", "cuMemFreeAsync_ptsz"} <= set(alone)
    assert set(alone) - hooks <= {"none", *LEFT_TO_THE_DRIVER}
    assert done.stdout.splitlines() == [f"{name} {name in hooks}" for name in alone]
    assert done.stderr == ""
