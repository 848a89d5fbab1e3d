"""The driver API through ctypes, for test programs. Like FFmpeg, it finds calls with `dlsym`."""

import contextlib
import ctypes
import functools
import json
import os
import sys
import threading
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
INVALID_CONTEXT = 201
INVALID_HANDLE = 400
NOT_FOUND = 500
NOT_READY = 600
ILLEGAL_ADDRESS = 700
NOT_SUPPORTED = 801
CAPTURE_UNSUPPORTED = 900
CAPTURE_INVALIDATED = 901

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
PER_THREAD_STREAM = 2
ON_DEVICE, ON_HOST_NODE = 1, 3
POSIX_FD, FABRIC = 1, 8
RELEASE_THRESHOLD, RESERVED, MOST_RESERVED, USED, MOST_USED = range(4, 9)

ATTRIBUTES = {
    "context": 1,
    "type": 2,
    "device_pointer": 3,
    "host_pointer": 4,
    "sync_memops": 6,
    "buffer_id": 7,
    "managed": 8,
    "device": 9,
    "exportable": 10,
    "start": 11,
    "size": 12,
    "mapped": 13,
    "handle_types": 14,
    "pool": 17,
    "decompresses": 21,
}

# The exit status of a program that this driver or machine can't run.
SKIPPED = 77


def skip(reason):
    print(reason, file=sys.stderr, flush=True)
    os._exit(SKIPPED)


class ArrayShape(ctypes.Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("width", "height", "depth")),
        *((name, c_uint) for name in ("format", "channels", "flags")),
    )


class IpcHandle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class Cuda:
    """Starts with the first device's primary context current."""

    def __init__(self, library=None):
        self.library = library or ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.primary = self.use_device(0)

    def result(self, name, *arguments):
        wide = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
        if not hasattr(self.library, name):
            skip(f"this driver lacks {name}")
        return getattr(self.library, name)(*wide)

    def call(self, name, *arguments):
        result = self.result(name, *arguments)
        assert result == 0, f"{name} gave {result}"

    def make(self, name, *arguments):
        """For a call whose first parameter receives its answer."""
        answer = c_uint64()
        self.call(name, byref(answer), *arguments)
        return answer.value

    def need_devices(self, count):
        if self.make("cuDeviceGetCount") < count:
            skip(f"it needs {count} devices")

    def need_peers(self):
        self.need_devices(2)
        if not self.make("cuDeviceCanAccessPeer", 1, 0):
            skip("the devices can't be peers")

    def use_device(self, ordinal):
        if ordinal > 0:
            self.need_devices(ordinal + 1)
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

    def address_range(self, pointer):
        size = c_uint64()
        return self.make("cuMemGetAddressRange_v2", byref(size), pointer), size.value

    def attribute(self, pointer, name):
        return self.make("cuPointerGetAttribute", ATTRIBUTES[name], pointer)

    def attributes(self, pointer, *names):
        answers = [c_uint64() for _ in names]
        which = (c_int * len(names))(*(ATTRIBUTES[name] for name in names))
        places = (c_uint64 * len(names))(*map(ctypes.addressof, answers))
        self.call("cuPointerGetAttributes", len(names), which, places, pointer)
        return [answer.value for answer in answers]

    def set_sync_memops(self, pointer, value):
        self.call("cuPointerSetAttribute", byref(c_uint(value)), ATTRIBUTES["sync_memops"], pointer)

    @contextlib.contextmanager
    def capturing(self, stream, mode, result=0):
        """Requires that the capture ends with `result`. The value receives its graph."""
        graph = c_uint64()
        self.call("cuStreamBeginCapture_v2", stream, mode)
        yield graph
        assert self.result("cuStreamEndCapture", stream, byref(graph)) == result

    def launch(self, graph):
        self.call("cuGraphLaunch", self.make("cuGraphInstantiateWithFlags", graph, 0), None)

    def new_green_context(self):
        """Returns its own handle, and its handle as a context."""
        resource = ctypes.create_string_buffer(1024)
        self.call("cuDeviceGetDevResource", 0, resource, 1)
        description = self.make("cuDevResourceGenerateDesc", resource, 1)
        green = self.make("cuGreenCtxCreate", description, 0, 1)
        return green, self.make("cuCtxFromGreenCtx", green)

    def physical_memory(self, size, device=0, handle_types=0, rdma=False):
        """The arguments of `cuMemCreate`, after the handle."""
        return size, (c_int * 8)(1, handle_types, ON_DEVICE, device, 0, 0, rdma << 8), 0

    def create(self, size, **properties):
        return self.make("cuMemCreate", *self.physical_memory(size, **properties))

    def try_create(self, size, **properties):
        return self.result(
            "cuMemCreate", byref(c_uint64()), *self.physical_memory(size, **properties)
        )

    def reserve(self, size):
        return self.make("cuMemAddressReserve", size, 0, 0, 0)

    def grant(self, address, size, device=0):
        self.call("cuMemSetAccess", address, size, (c_int * 3)(ON_DEVICE, device, 3), 1)

    def map_physical(self, handle, size, address=None):
        address = address or self.reserve(size)
        self.call("cuMemMap", address, size, 0, handle, 0)
        self.grant(address, size)
        return address

    def new_pool(self, handle_types=0):
        """It keeps all that is freed, as frameworks have theirs do."""
        pool = self.make("cuMemPoolCreate", (c_int * 22)(1, handle_types, ON_DEVICE, 0))
        self.call("cuMemPoolSetAttribute", pool, RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))
        return pool

    def pool_figure(self, pool, attribute):
        figure = c_uint64()
        self.call("cuMemPoolGetAttribute", pool, attribute, byref(figure))
        return figure.value

    def in_thread(self, work):
        """Runs `work` to its end in a new thread on the first device, and returns its answer."""
        answers = []

        def start():
            self.call("cuCtxSetCurrent", self.primary)
            answers.append(work())

        thread = threading.Thread(target=start)
        thread.start()
        thread.join()
        return answers[0]

    def export(self, pointer):
        handle = IpcHandle()
        self.call("cuIpcGetMemHandle", byref(handle), pointer)
        return bytes(handle)

    def open_handle(self, handle):
        return self.make("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), 1)

    def try_open_handle(self, handle):
        copy = IpcHandle.from_buffer_copy(handle)
        return self.result("cuIpcOpenMemHandle_v2", byref(c_uint64()), copy, 1)

    def simulator(self, name):
        if not hasattr(self.library, name):
            skip("it needs the simulator")
        return getattr(self.library, name)

    def figure(self, name, device=0):
        figure = self.simulator("simcuda_figure")
        figure.restype = c_uint64
        return figure(name.encode(), device)

    def bytes_on_host(self, pointer, size):
        count = self.simulator("simcuda_bytes_on_host")
        count.restype = c_size_t
        return count(c_uint64(pointer), c_size_t(size))

    def new_kernel(self, *sizes, is_library_kernel=False):
        """A kernel of the simulator's, with parameters of these sizes."""
        make = self.simulator("simcuda_kernel")
        make.restype = c_uint64
        return make((c_size_t * len(sizes))(*sizes), len(sizes), is_library_kernel)

    def try_launch_on(self, pointer):
        """Launches a kernel that reads the byte at `pointer`."""
        argument = c_uint64(pointer)
        parameters = (c_uint64 * 1)(ctypes.addressof(argument))
        return self.result("cuLaunchKernel", self._reader, *[1] * 6, 0, None, parameters, None)

    @functools.cached_property
    def _reader(self):
        return self.new_kernel(8)

    def fail(self, call, result, skipped=0, times=1):
        """With no `call`, calls of every name count."""
        self.simulator("simcuda_fail")(call and call.encode(), skipped, times, result)


def spillway_report(scope=0):
    buffer = ctypes.create_string_buffer(1 << 20)
    ctypes.CDLL(None).spillway_report(scope, buffer, ctypes.c_size_t(len(buffer)))
    return json.loads(buffer.value)


def device_report():
    return spillway_report()["devices"][0]
