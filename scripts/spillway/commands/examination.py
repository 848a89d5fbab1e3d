"""The facts for `spillway doctor`. Each part runs in a process of its own, as a broken library or
driver may crash or hang."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from ctypes import byref
from typing import Any

from .. import library, program
from ..errors import CommandError
from ..installation import LIBRARY, PACKAGE
from ..progress import Progress
from .inherited import inherited_environment
from .preload import with_preload

# With -c, the first place on the path would be the user's present folder.
START = f"import sys; sys.path[0] = sys.argv[1]; import {__name__} as it; it.answer(*sys.argv[2:])"
OLDEST_DRIVER = 11080
OUT_OF_MEMORY = 2
TEST_BYTES = b"spillway" * 512


class Failure(Exception):
    """`code` is the driver's, if it is the driver that has refused."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class NoDriver(Failure):
    pass


def of_library(seconds: float) -> Any:
    return _ask(["library"], with_preload(inherited_environment()), seconds)


def of_driver(seconds: float) -> Any:
    return _ask(["driver"], inherited_environment(), seconds)


def of_device(ordinal: int, seconds: float) -> Any:
    """Of the user's settings only those for spilling apply, so no file of theirs is written."""
    environment = {
        name: value
        for name, value in inherited_environment().items()
        if name.startswith("SPILLWAY_SPILL") or not name.startswith("SPILLWAY_")
    } | {"SPILLWAY_DEVICE_LIMIT": "0", "SPILLWAY_REPORT": "off", "SPILLWAY_LOG": "off"}
    return _ask(["device", str(ordinal)], with_preload(environment), seconds)


def _ask(part: list[str], environment: dict[str, str], seconds: float) -> Any:
    child = subprocess.Popen(
        [sys.executable, "-c", START, PACKAGE.parent, *part],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        with Progress(f"examining the {' '.join(part)}"):
            output, complaints = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Failure(f"there was no answer in {seconds:g} s") from None
    finally:
        child.kill()  # One that is stuck in the kernel can't be waited for.
    if child.returncode != 0:
        last_words = complaints.decode(errors="replace").strip().rpartition("\n")[2]
        crash = child.returncode < 0 and f"it crashed ({signal.strsignal(-child.returncode)})"
        raise Failure(crash or last_words or f"it ended with status {child.returncode}")
    found = json.loads(output.splitlines()[-1])
    if "failure" in found:
        raise (NoDriver if found["no_driver"] else Failure)(found["failure"], found["code"])
    return found


def answer(part: str, *arguments: str) -> None:
    """This and all that follows run in the child. Its last line of output is the answer."""
    parts: dict[str, Callable[..., Any]] = {
        "library": _library,
        "driver": _driver,
        "device": _device,
    }
    try:
        found = parts[part](*map(int, arguments))
    except Failure as failure:
        no_driver = isinstance(failure, NoDriver)
        found = {"failure": str(failure), "code": failure.code, "no_driver": no_driver}
    except CommandError as error:
        sys.exit(error.args[0])
    print(f"\n{json.dumps(found)}", flush=True)
    os._exit(0)  # The driver's teardown is one more place to hang.


def _library() -> Any:
    preloaded = hasattr(ctypes.CDLL(None), "spillway_trim")
    library.load()
    if not preloaded:
        raise Failure(f"the loader ignores {LIBRARY} in LD_PRELOAD")
    return {"problems": library.settings_problems(), "host": library.describe("host")}


class _Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            absent = str(error).startswith("libcuda.so.1: cannot open")
            raise (NoDriver if absent else Failure)(str(error)) from None

    def path(self) -> str:
        """The file's own name has the driver's version."""
        info = (ctypes.c_char_p * 4)()
        ctypes.CDLL(None).dladdr(self._library.cuInit, info)
        return os.path.realpath(os.fsdecode(info[0])) if info[0] else "libcuda.so.1"

    def call(self, name: str, *arguments: Any) -> None:
        self.check(name, getattr(self._library, name)(*arguments))

    def check(self, name: str, result: int) -> None:
        if result == 0:
            return
        text = ctypes.c_char_p()
        self._library.cuGetErrorName(result, byref(text))
        raise Failure(f"{name} returned {os.fsdecode(text.value or f'error {result}')}", result)

    def find(self, name: str) -> Any:
        """As the CUDA runtime does."""
        address = ctypes.c_void_p()
        self.call("cuGetProcAddress", name.encode(), byref(address), OLDEST_DRIVER, None)
        return ctypes.cast(address, ctypes.CFUNCTYPE(ctypes.c_int))


def _driver() -> Any:
    driver, version, count = _Driver(), ctypes.c_int(), ctypes.c_int()
    found: dict[str, Any] = {"path": driver.path(), "version": 0, "devices": [], "refusal": None}
    try:
        driver.call("cuDriverGetVersion", byref(version))
        found["version"] = version.value
        driver.call("cuInit", 0)
        driver.call("cuDeviceGetCount", byref(count))
        for ordinal in range(count.value):
            name, total = ctypes.create_string_buffer(256), ctypes.c_size_t()
            driver.call("cuDeviceGetName", name, len(name) - 1, ordinal)
            driver.call("cuDeviceTotalMem_v2", byref(total), ordinal)
            found["devices"].append([name.value.decode(errors="replace"), total.value])
    except Failure as failure:
        found["refusal"] = str(failure), failure.code
    return found


def _device(ordinal: int) -> Any:
    driver, context = _Driver(), ctypes.c_void_p()
    driver.call("cuInit", 0)
    driver.call("cuDevicePrimaryCtxRetain", byref(context), ordinal)
    driver.call("cuCtxSetCurrent", context)
    found: dict[str, Any] = _try_to_spill(driver)
    others = {
        "cuMemAllocAsync": _why_it_fails(driver, _allocate_in_stream),
        "cuMemCreate": _why_it_fails(driver, lambda driver: _create_and_map(driver, ordinal)),
    }
    return found | {"others": others} | library.describe("device")


def _try_to_spill(driver: _Driver) -> dict[str, str]:
    """Under a device limit of 0, one request takes the whole way to the host."""
    block, size = ctypes.c_uint64(), ctypes.c_size_t(len(TEST_BYTES))
    result = driver.find("cuMemAlloc")(byref(block), size)
    report = program.report()
    if not report or not any(device["requests"] for device in report["devices"]):
        raise Failure("its allocations don't pass through Spillway")
    for event in report["events"]:
        if event["kind"] == "oom":
            return {"spills_to": "", "why_not": event["message"].partition("can't spill: ")[2]}
    driver.check("cuMemAlloc", result)
    _read_back(driver, block)
    return {"spills_to": report["devices"][0]["spill_tier"], "why_not": ""}


def _read_back(driver: _Driver, block: ctypes.c_uint64) -> None:
    copy, size = ctypes.create_string_buffer(len(TEST_BYTES)), ctypes.c_size_t(len(TEST_BYTES))
    driver.call("cuMemcpyHtoD_v2", block, TEST_BYTES, size)
    driver.call("cuMemcpyDtoH_v2", copy, block, size)
    if copy.raw != TEST_BYTES:
        raise Failure("a spilled block didn't read back as it was written")


def _why_it_fails(driver: _Driver, allocate: Callable[[_Driver], ctypes.c_uint64]) -> str:
    """Empty if the request spills and reads back intact."""
    try:
        _read_back(driver, allocate(driver))
    except Failure as failure:
        report = program.report()
        refusal = report["events"][-1]["message"] if report and report["events"] else ""
        is_refusal = failure.code == OUT_OF_MEMORY
        return (is_refusal and refusal.partition("can't spill: ")[2]) or str(failure)
    return ""


def _allocate_in_stream(driver: _Driver) -> ctypes.c_uint64:
    block = ctypes.c_uint64()
    driver.call("cuMemAllocAsync", byref(block), ctypes.c_size_t(len(TEST_BYTES)), None)
    return block


def _create_and_map(driver: _Driver, ordinal: int) -> ctypes.c_uint64:
    handle, block, size, zero = (ctypes.c_uint64() for _ in range(4))
    pinned, on_device, read_write = 1, 1, 3
    properties = (ctypes.c_int * 8)(pinned, 0, on_device, ordinal)
    driver.call("cuMemGetAllocationGranularity", byref(size), properties, 0)
    driver.call("cuMemCreate", byref(handle), size, properties, zero)
    driver.call("cuMemAddressReserve", byref(block), size, zero, zero, zero)
    driver.call("cuMemMap", block, size, zero, handle, zero)
    access = (ctypes.c_int * 3)(on_device, ordinal, read_write)
    driver.call("cuMemSetAccess", block, size, access, ctypes.c_size_t(1))
    return block
