"""`spillway.enable()`: loads the library into a Python process that is already running."""

from __future__ import annotations

import ctypes
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from .installation import LIBRARY
from .program import PROCESS, call

TOO_LATE = (
    "This process already has a CUDA context, so Spillway stays off: restart the process or the "
    "notebook's kernel, and enable Spillway before anything is put on the GPU."
)


class NotEnabled(Exception):
    """Its text is one sentence that says what to do."""


def enable(**settings: Any) -> bool:
    """Switches Spillway on in this process, and returns whether it is on.

    Each keyword sets a variable: `device_limit="8G"` sets SPILLWAY_DEVICE_LIMIT. A bad one raises
    ValueError. Call this before anything is put on the GPU. A later call gives a warning instead.
    """
    try:
        if ignored := switch_on(settings):
            message = f"CUDA has started, so it is too late to change {', '.join(ignored)}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    except NotEnabled as why:
        warnings.warn(str(why), RuntimeWarning, stacklevel=2)
        return False
    if "IPython" in sys.modules:
        from .cells import name_cells

        name_cells(sys.modules["IPython"].get_ipython())
    return True


def switch_on(settings: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> list[str]:
    """`defaults` yield to the environment. Returns the variables that it is too late to change."""
    chosen = _as_variables(settings)
    is_on = hasattr(PROCESS, "spillway_report")
    if is_on and not hasattr(PROCESS, "spillway_internal_has_started"):
        raise NotEnabled("Another release of Spillway is preloaded, so run without that preload.")
    if call("spillway_internal_has_started", ctypes.c_bool):
        return [name for name, value in chosen.items() if os.environ.get(name) != value]
    driver = None if is_on else _loaded_driver()
    has_cuda_started = driver is not None and _refuse_if_it_has_a_context(driver)

    # As under `spillway run`, JAX and TensorFlow get allocators that can spill.
    usual = _as_variables({"framework_allocator": "auto", **(defaults or {})})
    chosen = {name: usual[name] for name in usual if not os.environ.get(name, "").strip()} | chosen
    before = {name: os.environ.get(name) for name in chosen}
    os.environ.update(chosen)
    try:
        problems = _problems_with(chosen, PROCESS if is_on else _load(os.RTLD_LOCAL))
    except NotEnabled:
        _restore(before)
        raise
    if problems:
        _restore(before)
    # Merely loading the library hooks a driver that is already there. That must be completed even
    # after a bad setting, as a free that missed the hooks could corrupt the pools.
    if not is_on and (driver is not None or not problems):
        _load(os.RTLD_GLOBAL)
        if not call("spillway_internal_enable", ctypes.c_bool, ctypes.c_bool(has_cuda_started)):
            raise NotEnabled("Spillway can't hook this process, so start it with `spillway run`.")
    if problems:
        raise ValueError("; ".join(problems))
    return []


def _as_variables(settings: Mapping[str, Any]) -> dict[str, str]:
    given = {name: value for name, value in settings.items() if value is not None}
    return {f"SPILLWAY_{name.upper()}": _as_text(value) for name, value in given.items()}


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)


def _restore(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value


def _load(mode: int) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(LIBRARY), mode)
    except OSError as error:
        raise NotEnabled(
            f"Spillway can't be loaded now ({error}), so enable it before any other import, or "
            "start the process with `spillway run`."
        ) from None


def _problems_with(chosen: Mapping[str, str], library: ctypes.CDLL) -> list[str]:
    """The library itself warns of a bad variable that was in the environment already."""
    from .library import describe

    problems: list[str] = describe("settings", library)["problems"]
    return [each for each in problems if any(name in each for name in chosen)]


def _loaded_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


def _refuse_if_it_has_a_context(driver: ctypes.CDLL) -> bool:
    """Returns whether the program has started the driver, as `torch.cuda.is_available()` does.

    With a context, the program may hold memory and streams that Spillway has never seen. Its
    figures would be wrong, and it would take that memory for another process's.
    """
    count, device, is_active, flags = (ctypes.c_int() for _ in range(4))
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return False
    current = ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(current))
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active or current:
            raise NotEnabled(TOO_LATE)
    return True
