"""What a Python program can ask of the Spillway that it runs under: the calls of spillway.h."""

from __future__ import annotations

import contextlib
import ctypes
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .heap.groups import Holder

MODES = ("auto", "persistent", "dedicated", "resident")
SCOPES = ("process", "thread")

# It has the library's functions once that is preloaded, or `enable` has loaded it.
PROCESS = ctypes.CDLL(None)


def push_mode(mode: str | int) -> None:
    """Opens a mode scope, in which this thread's allocations have a mode. Scopes nest."""
    call("spillway_push_mode", None, ctypes.c_int(_number_of(mode, MODES, "mode")))


def pop_mode() -> None:
    """Closes this thread's innermost mode scope."""
    call("spillway_pop_mode", None)


@contextlib.contextmanager
def mode(name: str | int) -> Iterator[None]:
    """A mode scope, for a `with` statement or as a decorator. It belongs to the thread."""
    push_mode(name)
    try:
        yield
    finally:
        pop_mode()


def persistent() -> contextlib._GeneratorContextManager[None]:
    """A mode scope for data that is rarely freed."""
    return mode("persistent")


def dedicated() -> contextlib._GeneratorContextManager[None]:
    """A mode scope for blocks that should go back to the driver when they are freed."""
    return mode("dedicated")


def resident() -> contextlib._GeneratorContextManager[None]:
    """A mode scope in which nothing spills, for a search that goes on until memory runs out."""
    return mode("resident")


def report(scope: str | int = "process") -> dict[str, Any] | None:
    """None before the first CUDA call. The scope "thread" lists only this thread's streams."""
    number, size = ctypes.c_int(_number_of(scope, SCOPES, "scope")), 1 << 18
    while True:
        buffer = ctypes.create_string_buffer(size)
        length = call("spillway_report", ctypes.c_size_t, number, buffer, ctypes.c_size_t(size))
        if not length:
            return None
        if length < size:
            return dict(json.loads(buffer.value))
        size = 2 * length  # It may have grown again by the next call.


def holders(seconds: float | None = None) -> list[Holder]:
    """Lists the variables that keep PyTorch's tensors and JAX's arrays alive, largest first.

    Each entry has a `path` such as `trainer.history["logits"]`, its `bytes` and its `tensors`. The
    search takes at most `seconds`, by default 4, and a last entry says so if it had to stop.
    """
    from .heap import find_holders

    if seconds is None:
        return find_holders()
    if not isinstance(seconds, (int, float)) or not seconds > 0:
        raise ValueError(f"seconds must be a number above 0, and not {seconds!r}")
    return find_holders(seconds)


def trim() -> int:
    """Returns idle pages to the driver, and says how many bytes. Waits for the device."""
    return int(call("spillway_trim", ctypes.c_size_t) or 0)


def pool_handle() -> int | None:
    """The current device's CUmemoryPool under SPILLWAY_POOL=async."""
    handle: int | None = call("spillway_pool_handle", ctypes.c_void_p)
    return handle


def _number_of(value: str | int, names: tuple[str, ...], what: str) -> int:
    if isinstance(value, str) and value in names:
        return names.index(value)
    if isinstance(value, int) and 0 <= value < len(names):
        return value
    raise ValueError(f"{value!r} is no {what}; the {what}s are {', '.join(names)}")


def call(name: str, result: Any, *arguments: Any) -> Any:
    """Calls a function of the library, or returns None if Spillway isn't on in this process."""
    function = getattr(PROCESS, name, None)
    if function is None:
        return None
    function.restype = result
    return function(*arguments)
