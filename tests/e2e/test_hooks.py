"""Every route to the driver leads through Spillway, and nothing else changes."""

import re
import sys

import pytest

from harness import LIBRARY, PROGRAMS, exit_report, run

ROUTES = ["symbol", "dlsym", "default", "cuGetProcAddress"]


def python(code):
    return [sys.executable, "-c", f"import ctypes, os\n{code}"]


@pytest.mark.parametrize("simulator", ["sim", "sim-cuda11"])
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_is_pooled_and_counted_once(route, simulator, tmp_path):
    command, path = [PROGRAMS / "routes", route], PROGRAMS / simulator
    assert run(command, tmp_path, preload=False, LD_LIBRARY_PATH=path).stdout == "100\n"
    done = run(command, tmp_path, LD_LIBRARY_PATH=path)
    assert (done.stdout, done.stderr) == ("1\n", "")
    assert exit_report(tmp_path)["devices"][0]["requests"] == 100


@pytest.mark.parametrize("route", ROUTES)
def test_a_local_plugin_is_hooked_too(route, tmp_path):
    code = f"print(ctypes.CDLL('{PROGRAMS}/libroutes.so').allocate_by(b'{route}'))"
    assert run(python(code), tmp_path).stdout == "1\n"


def test_rtld_next_still_starts_from_its_caller(tmp_path):
    chain = f"{LIBRARY} {PROGRAMS}/libnext_link1.so {PROGRAMS}/libnext_link2.so"
    code = "print(ctypes.CDLL(None).links_from_here(10))"
    assert run(python(code), tmp_path, LD_PRELOAD=chain).stdout == "2\n"


def test_a_probe_finds_only_what_the_driver_has(tmp_path):
    code = """
process = ctypes.CDLL(None)
print(hasattr(process, 'cuInit'), hasattr(process, 'cuMemAlloc_v2'))
driver = ctypes.CDLL('libcuda.so.1', ctypes.RTLD_GLOBAL)
for place in process, driver:
    print(hasattr(place, 'cuMemAlloc_v2'), hasattr(place, 'cuGetProcAddress_v2'))
"""
    done = run(python(code), tmp_path, LD_LIBRARY_PATH=PROGRAMS / "sim-cuda11")
    assert done.stdout == "False False\nTrue False\nTrue False\n"


def test_dlerror_tells_of_the_programs_own_look_up(tmp_path):
    code = """
process = ctypes.CDLL(None)
dlsym, dlerror = process.dlsym, process.dlerror
dlerror.restype = ctypes.c_char_p
driver = ctypes.c_void_p(ctypes.CDLL('libcuda.so.1')._handle)
for name in b'cuMemAlloc_v2', b'cuGetProcAddress_v2', b'cuNothing':
    dlsym(driver, name)
    print(dlerror())
"""
    path = PROGRAMS / "sim-cuda11"
    alone = run(python(code), tmp_path, preload=False, LD_LIBRARY_PATH=path).stdout
    assert alone.startswith("None\n") and alone.count("undefined symbol") == 2
    assert run(python(code), tmp_path, LD_LIBRARY_PATH=path).stdout == alone


def test_it_is_idle_until_cuda_is_used(tmp_path):
    wanted = "^(Threads|Sig(Cgt|Blk|Ign))|libspillway|libcuda"
    command = ["grep", "-hE", wanted, "/proc/self/status", "/proc/self/maps"]
    alone = run(command, tmp_path, preload=False)
    done = run(command, tmp_path, pool="nonsense")
    assert done.stdout.splitlines()[:4] == alone.stdout.splitlines()
    assert "libspillway" in done.stdout and "libcuda" not in done.stdout
    assert done.stderr == "" and not list(tmp_path.iterdir())


def test_a_machine_without_a_device_gets_no_report(tmp_path):
    code = "print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    assert run(python(code), tmp_path, devices=0).stdout == "100\n"
    assert not list(tmp_path.iterdir())


def test_the_library_needs_only_libc_and_exports_only_its_own_names(tmp_path):
    dynamic = run(["readelf", "-dVW", LIBRARY], tmp_path, preload=False).stdout
    needed = set(re.findall(r"NEEDED.*\[([a-z]+)", dynamic))
    assert "libc" in needed and needed <= {"libc", "libdl", "libpthread", "ld"}
    assert "GLIBC_PRIVATE" not in dynamic
    symbols = run(["nm", "-Dj", "--defined-only", LIBRARY], tmp_path, preload=False).stdout.split()
    assert [name for name in symbols if not re.match("cu[A-Z]|spillway_", name)] == ["dlsym"]


def test_a_program_that_uses_the_header_runs_without_the_preload(tmp_path):
    assert run([PROGRAMS / "uses_header"], tmp_path, preload=False).stdout == "0 0 0\n"


def test_the_header_reaches_the_library(tmp_path):
    cuda_user = f"{LIBRARY} {PROGRAMS}/liblate_free.so"
    done = run([PROGRAMS / "uses_header"], tmp_path, LD_PRELOAD=cuda_user)
    assert done.stdout.startswith("1 7 0\n")
