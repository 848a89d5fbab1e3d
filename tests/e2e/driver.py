"""The driver API through ctypes, for test programs. Like FFmpeg, it finds calls with `dlsym`."""

import ctypes
import json
from ctypes import byref, c_int, c_uint64

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
INVALID_CONTEXT = 201
NOT_READY = 600
NOT_SUPPORTED = 801


class IpcHandle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class Cuda:
    """Starts with the first device's primary context current."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.library.simcuda_figure.restype = c_uint64
        self.call("cuInit", 0)
        self.primary = self.use_device(0)

    def result(self, name, *arguments):
        wide = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
        return getattr(self.library, name)(*wide)

    def call(self, name, *arguments):
        result = self.result(name, *arguments)
        assert result == 0, f"{name} gave {result}"

    def make(self, name, *arguments):
        """For a call whose first parameter receives its answer."""
        answer = c_uint64()
        self.call(name, byref(answer), *arguments)
        return answer.value

    def use_device(self, ordinal):
        context = self.make("cuDevicePrimaryCtxRetain", ordinal)
        self.call("cuCtxSetCurrent", context)
        return context

    def allocate(self, size):
        return self.make("cuMemAlloc_v2", size)

    def try_allocate(self, size):
        return self.result("cuMemAlloc_v2", byref(c_uint64()), size)

    def free(self, pointer):
        self.call("cuMemFree_v2", pointer)

    def write(self, pointer, content):
        self.call("cuMemcpyHtoD_v2", pointer, content, len(content))

    def read(self, pointer, size):
        buffer = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", buffer, pointer, size)
        return buffer.raw

    def free_bytes(self):
        return self.make("cuMemGetInfo_v2", None)

    def new_stream(self):
        """Non-blocking, so that only an explicit wait runs its work."""
        return self.make("cuStreamCreate", 1)

    def block_stream(self, stream):
        """Queues work that ends only once the returned flag's `value` is set to 1."""
        flag = self.make("cuMemHostAlloc", 4, 0)
        self.call("cuStreamWaitValue32_v2", stream, flag, 1, 0)
        return c_int.from_address(flag)

    def export(self, pointer):
        handle = IpcHandle()
        self.call("cuIpcGetMemHandle", byref(handle), pointer)
        return bytes(handle)

    def open_handle(self, handle):
        return self.make("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), 1)

    def figure(self, name, device=0):
        return self.library.simcuda_figure(name.encode(), device)

    def fail(self, call, result, skipped=0, times=1):
        self.library.simcuda_fail(call.encode(), skipped, times, result)


def spillway_report(scope=0):
    buffer = ctypes.create_string_buffer(1 << 20)
    ctypes.CDLL(None).spillway_report(scope, buffer, ctypes.c_size_t(len(buffer)))
    return json.loads(buffer.value)


def device_report():
    return spillway_report()["devices"][0]
