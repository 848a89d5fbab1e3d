"""The program's symbols stay its own, and every route to the driver's leads through Spillway."""

import _ctypes
import ctypes
import os
import shutil
from collections import Counter
from ctypes import byref, c_uint64, c_void_p
from pathlib import Path

import pytest

from driver import Cuda
from harness import LIBRARY, PROGRAMS, MiB, command_without_cuda, exit_report, run

SIMULATOR = PROGRAMS / "sim/libcuda.so.1"
STUBS = PROGRAMS / "liblazy_stubs.so"
PLUGIN = PROGRAMS / "liblinked_plugin.so"


def start(program, folder, *arguments, **options):
    """Like `play`, but the function is the first to load a driver."""
    return run(command_without_cuda(program, *arguments), folder, **options)


def assert_counted(done, folder, requests):
    assert done.stderr == ""
    assert exit_report(folder)["devices"][0]["requests"] == requests


def file_of(address):
    info = (ctypes.c_char_p * 4)()
    ctypes.CDLL(None).dladdr(ctypes.cast(address, c_void_p), info)
    return info[0].decode()


def free_the_first_of_two(cuda, free):
    first, second = cuda.allocate(4096), cuda.allocate(4096)
    cuda.write(second, b"kept")
    assert free(c_uint64(first)) == 0
    assert cuda.read(second, 4) == b"kept"


def use_lazy_stubs(mode):
    assert ctypes.CDLL(STUBS, mode).start_cuda() == 0
    names = ctypes.CDLL(None if mode == os.RTLD_GLOBAL else STUBS)
    assert file_of(names.cuInit) == str(STUBS)
    free_the_first_of_two(Cuda(names), names.cuMemFree_v2)


@pytest.mark.parametrize("mode", [os.RTLD_GLOBAL, os.RTLD_LOCAL], ids=["global", "local"])
def test_stubs_with_the_drivers_names_run_and_are_reported(mode, tmp_path):
    assert_counted(start(use_lazy_stubs, tmp_path, mode), tmp_path, 2)


def use_pointer_variables():
    assert ctypes.CDLL(PROGRAMS / "libpointer_variables.so").load_and_allocate() == 0


def test_variables_with_the_drivers_names_stay_the_programs(tmp_path):
    assert_counted(start(use_pointer_variables, tmp_path), tmp_path, 1)


def free_in_a_plugin(route, mode, loads_the_driver):
    cuda = None if loads_the_driver else Cuda()
    plugin = ctypes.CDLL("", handle=open_library(PLUGIN, mode))
    free_the_first_of_two(cuda or Cuda(), getattr(plugin, f"free_by_{route}"))


def open_library(path, mode):
    """ctypes itself always adds RTLD_NOW."""
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = c_void_p
    return dlopen(bytes(path), mode)


@pytest.mark.parametrize("loads_the_driver", [False, True])
@pytest.mark.parametrize("mode", [os.RTLD_LAZY, os.RTLD_NOW], ids=["lazy", "now"])
@pytest.mark.parametrize("route", ["call", "lazy_call", "data", "copy", "dlsym"])
def test_a_deep_bound_plugins_free_leaves_its_neighbour(route, mode, loads_the_driver, tmp_path):
    done = start(free_in_a_plugin, tmp_path, route, mode | os.RTLD_DEEPBIND, loads_the_driver)
    assert_counted(done, tmp_path, 2)
    assert exit_report(tmp_path)["devices"][0]["bytes_leaked"] == 4096


def only_load_the_plugin():
    ctypes.CDLL(PLUGIN)


def test_a_constructor_that_uses_a_linked_driver_is_seen(tmp_path):
    assert_counted(start(only_load_the_plugin, tmp_path, ALLOCATE_AT_LOAD=1), tmp_path, 1)


def test_so_is_one_that_runs_before_spillways_own(tmp_path):
    done = run(["true"], tmp_path, LD_PRELOAD=f"{LIBRARY} {PLUGIN}", ALLOCATE_AT_LOAD=1)
    assert_counted(done, tmp_path, 1)


def test_a_program_that_is_built_for_gprof_is_hooked_too(tmp_path):
    program = PROGRAMS / "outgrow-for-gprof"
    assert "T __gmon_start__" in run(["nm", "-D", program], tmp_path, preload=False).stdout
    assert "every byte read back" in run([program], tmp_path, mib=64).stdout


def copy_of_the_simulator(folder, name="libcuda.so.1"):
    (folder := folder / str(len(os.listdir(folder)))).mkdir()
    return str(shutil.copy(SIMULATOR, folder / name))


def replace_the_driver(paths, how_far):
    """As CUDA.jl does, which tries the system's driver before a newer one."""
    for path in paths[:-1]:
        library = ctypes.CDLL(path)
        if how_far == "allocates":
            cuda = Cuda(library)
            cuda.free(cuda.allocate(1000))
            cuda.call("cuDevicePrimaryCtxRelease_v2", 0)
        else:
            assert library.cuDriverGetVersion(byref(c_uint64())) == 0
            assert how_far == "asks" or library.cuInit(0) == 0
        _ctypes.dlclose(library._handle)
    ctypes.CDLL(paths[-1])
    cuda = Cuda()
    assert file_of(cuda.library.simcuda_figure) == paths[-1]
    free_the_first_of_two(cuda, cuda.library.cuMemFree_v2)
    assert cuda.figure("cuMemAlloc_v2") == 1


@pytest.mark.parametrize("how_far", ["asks", "starts", "allocates"])
def test_a_driver_that_is_closed_makes_way_for_the_programs_choice(how_far, tmp_path):
    paths = [copy_of_the_simulator(tmp_path) for _ in range(2)]
    paths[1:1] = [paths[0]] * 5  # More than there are slots.
    done = start(replace_the_driver, tmp_path, paths, how_far, LD_LIBRARY_PATH="")
    assert_counted(done, tmp_path, 2 + 6 * (how_far == "allocates"))


def choose_the_second(first, second, uses_both):
    unused = ctypes.CDLL(first)
    assert unused.cuInit(0) == 0
    cuda = Cuda(ctypes.CDLL(second))
    free_the_first_of_two(cuda, cuda.library.cuMemFree_v2)
    assert cuda.figure("cuMemAlloc_v2") == 1
    if uses_both:
        other = Cuda(unused)
        free_the_first_of_two(other, unused.cuMemFree_v2)
        assert other.figure("cuMemAlloc_v2") == 2


def test_of_two_loaded_drivers_the_one_in_use_is_served(tmp_path):
    paths = [copy_of_the_simulator(tmp_path) for _ in range(2)]
    assert_counted(start(choose_the_second, tmp_path, *paths, False), tmp_path, 2)


def test_two_drivers_in_use_both_work_and_cost_one_line(tmp_path):
    paths = [copy_of_the_simulator(tmp_path) for _ in range(2)]
    (line,) = start(choose_the_second, tmp_path, *paths, True).stderr.splitlines()
    assert f"through {paths[0]} is not pooled" in line and line.endswith(paths[1])


def look_up(cuda, name, version=12000):
    address = c_void_p()
    cuda.call("cuGetProcAddress", name, byref(address), version, 0)
    return ctypes.CFUNCTYPE(ctypes.c_int, c_uint64, c_void_p)(address.value)


def hide_that_it_is_a_driver(driver, copy):
    """Gives the copy another soname."""
    copy.write_bytes(driver.read_bytes().replace(b"libcuda.so.1\0", b"libback.so.1\0"))


def free_through_a_forwarder():
    cuda = Cuda()
    assert cuda.make("cuDeviceTotalMem_v2", 0) == 512 * MiB
    free_the_first_of_two(cuda, cuda.library.cuMemFree_v2)
    for version in 12000, 99000:
        free = look_up(cuda, b"cuMemFree", version)
        free_the_first_of_two(cuda, lambda pointer, free=free: free(pointer, None))
    assert file_of(look_up(cuda, b"cuCtxDestroy")) == str(LIBRARY)  # It doesn't export this one.


@pytest.mark.parametrize("name", ["libcuda.so.1.1", "libbackend.so"])
def test_a_forwarder_whose_two_look_ups_disagree_is_hooked_once(name, tmp_path):
    shutil.copy(STUBS, tmp_path / "libcuda.so.1")
    behind = copy_of_the_simulator(tmp_path, name)
    if name == "libbackend.so":
        hide_that_it_is_a_driver(SIMULATOR, Path(behind))
    options = {"LD_LIBRARY_PATH": tmp_path, "DRIVER_BEHIND": behind, "device_limit": "50%"}
    assert_counted(start(free_through_a_forwarder, tmp_path, **options), tmp_path, 6)


def use_the_first_of_many(paths):
    libraries = [ctypes.CDLL(path) for path in paths]
    cuda = Cuda(libraries[0])
    free_the_first_of_two(cuda, cuda.library.cuMemFree_v2)
    assert cuda.figure("cuMemAlloc_v2") == 2


def test_where_a_free_could_pass_it_by_it_hands_out_no_slices_and_says_so(tmp_path):
    paths = [copy_of_the_simulator(tmp_path) for _ in range(5)]
    (line,) = start(use_the_first_of_many, tmp_path, paths).stderr.splitlines()
    assert "more than four driver libraries" in line and "hands out no slices" in line


def print_protections():
    Cuda()
    ctypes.CDLL(PLUGIN)
    pages = Counter()
    with open("/proc/self/maps") as maps:
        for line in maps:
            if "libcuda" in line or PLUGIN.name in line:
                addresses, protection, *_ = line.split()
                start, end = (int(each, 16) for each in addresses.split("-"))
                pages[line.split()[-1], protection] += end - start
    print(sorted(pages.items()))


def test_the_redirected_pages_get_their_protection_back(tmp_path):
    alone = start(print_protections, tmp_path, preload=False).stdout
    assert "r--p" in alone and start(print_protections, tmp_path).stdout == alone
