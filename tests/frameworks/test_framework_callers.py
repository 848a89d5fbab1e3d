"""NCCL inside another library, and Numba, on imitations. tests/real_programs runs Numba itself."""

import ctypes
import runpy
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest

from callers import Caller
from driver import OUT_OF_MEMORY
from harness import PROGRAMS, MiB, exit_report, play

DEVICE = {"mib": 64}


def allocate_beyond_the_device(cuda, function):
    library = ctypes.CDLL(PROGRAMS / "liblinked_nccl.so")
    if function.startswith("hidden"):
        call = ctypes.CFUNCTYPE(ctypes.c_int)(c_void_p.in_dll(library, function).value)
    else:
        call = getattr(library, function)
    print(call(cuda.library.cuMemAlloc_v2, byref(c_uint64()), c_size_t(100 * MiB)))


@pytest.mark.parametrize(
    ("function", "result"),
    [
        ("ncclCommInitRank", OUT_OF_MEMORY),
        ("hidden_call_of_nccl", OUT_OF_MEMORY),
        ("own_call_between", 0),
        ("own_call_after", 0),
    ],
)
def test_only_nccls_part_of_a_library_is_kept_from_spilling(function, result, tmp_path):
    assert play(allocate_beyond_the_device, tmp_path, function, **DEVICE).stdout == f"{result}\n"


NUMBA = """
def _attempt_allocation(allocator):
    return allocator()
"""


def refusals_under_numba(cuda, path, size):
    Caller(cuda, "numba/_helperlib.cpython-312-x86_64-linux-gnu.so")
    source = Path.cwd() / path
    source.parent.mkdir(parents=True)
    source.write_text(NUMBA)
    attempt = runpy.run_path(str(source))["_attempt_allocation"]
    for _ in range(20):
        block, refusals = c_uint64(), 0
        while attempt(lambda: cuda.library.cuMemAlloc_v2(byref(block), c_size_t(size))) != 0:  # noqa: B023
            refusals += 1
        print(refusals)
        cuda.library.cuMemFree_v2(block)


@pytest.mark.parametrize(
    ("path", "setting", "refusals"),
    [
        ("numba/cuda/cudadrv/driver.py", "auto", "1"),
        ("numba/cuda/cudadrv/driver.py", "off", "0"),
        ("another/driver.py", "auto", "0"),
    ],
)
def test_numba_is_refused_once_and_other_python_code_is_not(path, setting, refusals, tmp_path):
    done = play(refusals_under_numba, tmp_path, path, 100 * MiB, refuse_first=setting, **DEVICE)
    assert done.stdout.split()[0] == refusals and "didn't ask again" not in done.stderr


def test_numbas_arrays_come_from_the_pools(tmp_path):
    play(refusals_under_numba, tmp_path, "numba/cuda/cudadrv/driver.py", 1000, **DEVICE)
    (device,) = exit_report(tmp_path)["devices"]
    assert (device["requests"], device["driver_allocs"]) == (20, 1)


def export_from_nccl_on_a_nearly_full_device(cuda):
    library, block = ctypes.CDLL(PROGRAMS / "liblinked_nccl.so"), c_uint64()
    cuda.create(1018 * MiB)
    library.ncclCommInitRank(cuda.library.cuMemAlloc_v2, byref(block), c_size_t(2 * MiB))
    cuda.export(block.value)


def test_nccl_inside_another_library_exports_what_it_gets_in_the_headroom(tmp_path):
    assert play(export_from_nccl_on_a_nearly_full_device, tmp_path, mib=1024).stderr == ""
