"""NVIDIA's Python bindings and UCX's memory hooks, on top of Spillway."""

import ctypes
import importlib.util
from ctypes import c_int, c_size_t, c_uint64

import pytest

from harness import DEPS, PROGRAMS, SETUPS, MiB, exit_report, lacking, play

SIZES = [1000, 5000, 3 * MiB + 1, 20 * MiB]


def use_the_bindings(_):
    from cuda.bindings import driver as cu

    def checked(answer):
        assert answer[0] == cu.CUresult.CUDA_SUCCESS, answer
        return answer[1] if len(answer) == 2 else answer[1:]

    attribute = cu.CUpointer_attribute
    stream = checked(cu.cuStreamCreate(1))
    for _ in range(5):
        blocks = [(checked(cu.cuMemAlloc(size)), size) for size in SIZES]
        for pointer, size in blocks:
            checked(cu.cuMemsetD8Async(pointer, size % 251, size, stream))
            checked(cu.cuStreamSynchronize(stream))
            checked(cu.cuMemcpyHtoD(pointer, b"head", 4))
        for pointer, size in blocks:
            content = bytearray(size)
            checked(cu.cuMemcpyDtoH(content, pointer, size))
            assert content == b"head" + bytes([size % 251]) * (size - 4)
            inside = int(pointer) + size - 1
            base, length = checked(cu.cuMemGetAddressRange(inside))
            assert (int(base), length) == (int(pointer), size)
            wanted = [attribute.CU_POINTER_ATTRIBUTE_RANGE_SIZE]
            assert checked(cu.cuPointerGetAttributes(1, wanted, inside)) == [size]
            wanted = attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
            assert checked(cu.cuPointerGetAttribute(wanted, inside)) == 2
            checked(cu.cuMemFree(pointer))
    free, total = checked(cu.cuMemGetInfo())
    assert free <= total


@pytest.mark.any_driver
@pytest.mark.parametrize("setup", ["adaptive", "sam"])
def test_cuda_bindings_allocate_copy_and_query(setup, tmp_path):
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        lacking("cuda-bindings is not installed")
    play(use_the_bindings, tmp_path, **SETUPS[setup])
    (device,) = exit_report(tmp_path)["devices"]
    assert device["requests"] == 20 and device["bytes_leaked"] == 0
    assert device["driver_allocs"] < 20


ALLOCATED, FREED = 1 << 20, 1 << 21


class MemoryEvent(ctypes.Structure):
    _fields_ = (("address", c_uint64), ("size", c_size_t))


def listen_through_ucx(cuda, folder):
    events = []

    @ctypes.CFUNCTYPE(None, c_int, ctypes.POINTER(MemoryEvent), ctypes.c_void_p)
    def listen(kind, event, _):
        events.append((kind, event.contents.address, event.contents.size))

    ctypes.CDLL(f"{folder}libucs.so.0", ctypes.RTLD_GLOBAL)
    ucm = ctypes.CDLL(f"{folder}libucm.so.0")
    ucm.ucm_set_event_handler.restype = ctypes.c_int8
    assert ucm.ucm_set_event_handler(ALLOCATED | FREED, 0, listen, None) == 0

    blocks = [(cuda.allocate(size), size) for size in SIZES]
    for pointer, _ in blocks:
        cuda.free(pointer)
    ucm.ucm_unset_event_handler(ALLOCATED | FREED, listen, None)
    assert events == [(kind, *block) for kind in (ALLOCATED, FREED) for block in blocks]


@pytest.mark.clients
@pytest.mark.parametrize("far", ["n", "y"], ids=["near jumps", "far jumps"])
def test_ucx_patches_the_hooks_and_sees_each_slice(far, tmp_path):
    if not (DEPS / "ucx").exists():
        lacking("conda could not fetch UCX")
    options = {
        "LD_LIBRARY_PATH": f"{PROGRAMS}/sim:{DEPS}/cuda/lib",
        "UCX_MEM_CUDA_HOOK_MODE": "bistro",
        "UCX_MEM_BISTRO_FORCE_FAR_JUMP": far,
    }
    play(listen_through_ucx, tmp_path, f"{DEPS}/ucx/lib/", **options)
    (device,) = exit_report(tmp_path)["devices"]
    assert device["requests"] == len(SIZES) > device["driver_allocs"]
