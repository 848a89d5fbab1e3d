"""Reads objects without running any of the program's code.

`getattr`, `isinstance`, `repr` and even hashing a class may call the program's properties or
special methods. So everything here goes through the descriptors of CPython's own types.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from types import CellType, FrameType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

_THIS_PACKAGE = os.path.dirname(__file__) + os.sep
_OF_TYPE = vars(type)
_POINTER = ctypes.sizeof(ctypes.c_void_p)


def is_a(value: Any, kinds: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), kinds)


def name_of_class(cls: type) -> str:
    return str(_OF_TYPE["__name__"].__get__(cls))


def can_hold_references(cls: type) -> bool:
    """Whether the garbage collector can follow references out of the class's instances."""
    has_gc = 1 << 14  # Py_TPFLAGS_HAVE_GC
    return bool(_OF_TYPE["__flags__"].__get__(cls) & has_gc)


def members_of_class(cls: type) -> Iterator[tuple[Any, Any]]:
    """The names and values in the class's own dictionary, and then in those of its bases."""
    for base in _OF_TYPE["__mro__"].__get__(cls):
        yield from list(_OF_TYPE["__dict__"].__get__(base).items())


def attributes_of(value: Any) -> Mapping[Any, Any]:
    """The instance's own `__dict__`, or an empty mapping."""
    for base in _OF_TYPE["__mro__"].__get__(type(value)):
        found = _OF_TYPE["__dict__"].__get__(base).get("__dict__")
        if is_a(found, (GetSetDescriptorType, MemberDescriptorType)):
            with contextlib.suppress(AttributeError, TypeError):
                attributes = found.__get__(value)
                if type(attributes) is dict or is_a(value, type):
                    return attributes  # type: ignore[no-any-return]
    return {}


def imported(module: str, name: str) -> Any:
    """None if the module hasn't been imported, or its import hasn't got that far."""
    return attributes_of(sys.modules.get(module)).get(name)


def slots_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Those from `__slots__`, and the plain fields of a type that is written in C."""
    for name, member in members_of_class(type(value)):
        if is_a(member, MemberDescriptorType):
            with contextlib.suppress(AttributeError, TypeError):
                yield name, member.__get__(value)


def innermost_frames() -> dict[int, FrameType | None]:
    """For each thread's id, its innermost frame outside this package.

    A frame that kept a reference to itself would form a cycle, and would keep everything that the
    search has seen alive until the next garbage collection.
    """
    return {thread: _outside_this_package(each) for thread, each in sys._current_frames().items()}


def stack_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _outside_this_package(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_filename.startswith(_THIS_PACKAGE):
        frame = frame.f_back
    return frame


def locals_of(frame: FrameType) -> dict[str, Any]:
    """The local variables of a function's frame. A module's frame has none.

    Before Python 3.13, `frame.f_locals` stores a copy of the variables in the frame. That copy
    would keep tensors alive after the program had deleted them, and is what `locals()` returns.
    """
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals.items())
    cells = code.co_cellvars + code.co_freevars
    names = code.co_varnames + cells
    if sys.version_info >= (3, 11):  # An argument that is also a cell now has only one slot.
        names = tuple(dict.fromkeys(names))
    found = {}
    for slot, name in enumerate(names):
        with contextlib.suppress(ValueError):  # The variable is unbound.
            value = _value_in_slot(frame, slot)
            found[name] = value.cell_contents if name in cells and is_a(value, CellType) else value
    return found


class _InterpreterFrame(ctypes.Structure):
    """`_PyInterpreterFrame` of CPython 3.11 and 3.12, from internal/pycore_frame.h."""

    _fields_ = (("header", ctypes.c_void_p * 9), ("localsplus", ctypes.py_object * (1 << 20)))


_InterpreterFramePointer = ctypes.POINTER(_InterpreterFrame)


def _value_in_slot(frame: FrameType, slot: int) -> Any:
    """Reads CPython 3.9 to 3.12, whose layouts no longer change. Raises ValueError for a null."""
    if sys.version_info < (3, 11):  # The object's last field is the first slot.
        first = id(frame) + FrameType.__basicsize__ - _POINTER
        return ctypes.py_object.from_address(first + slot * _POINTER).value
    # `f_frame` follows the object's header and `f_back`. Another thread would move the frame's data
    # by returning from it, but can't run during the last line, which has no call or loop.
    f_frame = _InterpreterFramePointer.from_address(id(frame) + object.__basicsize__ + _POINTER)
    return f_frame.contents.localsplus[slot]
