"""Calls to the driver from a library with a name that Spillway looks for."""

import ctypes
import shutil
from ctypes import byref, c_uint64
from pathlib import Path

from harness import PROGRAMS

PYTORCH = "torch/lib/libc10_cuda.so"
CUPY = "cupy/cuda/memory.cpython-312-x86_64-linux-gnu.so"
COMMUNICATION = ["libnccl.so.2", "libuct_cuda.so.0", "libnvshmem_host.so.3", "libmpi.so.40"]


class Caller:
    """Calls the driver from a library with the given name."""

    def __init__(self, cuda, name):
        path = Path.cwd() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self.library = ctypes.CDLL(shutil.copy(PROGRAMS / "libcaller.so", path))
        self.cuda = cuda
        self.answer = c_uint64()

    def result(self, name, size, *rest):
        call = getattr(self.cuda.library, name)
        return self.library.call_from_here(call, byref(self.answer), c_uint64(size), *rest)

    def refusals_of(self, size):
        """Asks until it gets the block."""
        for refusals in range(5):
            if self.result("cuMemAlloc_v2", size) == 0:
                return refusals
        raise AssertionError("it is refused for good")
