"""Writes a chain of objects as the Python expression that leads along it."""

from __future__ import annotations

import contextlib
import itertools
import json
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, GeneratorType
from typing import Any

from . import peek
from .frameworks import Frameworks, Role, layers_of

LONGEST_KEY = 60

# One step of a path may pass objects that the user doesn't think of. `model.head` goes through the
# model's `__dict__` and its table of submodules.
LONGEST_STEP = 3


def path_along(chain: list[Any], frameworks: Frameworks) -> str:
    """The chain starts at a `Namespace`. Steps that have no name are left off the path's end."""
    namespace, *objects = chain
    names = (name for name, value in list(namespace.variables.items()) if value is objects[0])
    name = next(names, None)
    path = name if type(name) is str else _label_of(objects[0])
    unnamed, at = "", 0
    while following := objects[at + 1 : at + 1 + LONGEST_STEP]:
        step, length = _step_from(objects[at], following, frameworks)
        at += length
        if step:
            path, unnamed = path + unnamed + step, ""
        else:
            unnamed += f".{_label_of(objects[at])}"
    return f"{namespace.prefix}{path}{namespace.suffix}"


def _label_of(value: Any) -> str:
    return f"<{peek.name_of_class(type(value))}>"


def _step_from(parent: Any, following: list[Any], frameworks: Frameworks) -> tuple[str, int]:
    """Returns the step's text, which may be empty, and how many objects the step advances by."""
    members = {id(value): step for step, value in _members_of(parent, frameworks)}
    for length in range(len(following), 0, -1):
        if step := members.get(id(following[length - 1])):
            return step, length
    # The object may not be among the values, or another thread may be changing them.
    with contextlib.suppress(ValueError, RuntimeError, StopIteration):
        if peek.is_a(parent, dict):
            index = _index_of(following[0], dict.values(parent))
            return f"[{_text_of(next(itertools.islice(dict.keys(parent), index, None)))}]", 1
        for sequence in list, tuple, deque:
            if peek.is_a(parent, sequence):
                return f"[{_index_of(following[0], sequence.__iter__(parent))}]", 1
    return "", 1


def _index_of(wanted: Any, values: Iterable[Any]) -> int:
    return operator.indexOf(map(id, values), id(wanted))


def _members_of(parent: Any, frameworks: Frameworks) -> Iterator[tuple[str, Any]]:
    for name, value in itertools.chain(
        peek.slots_of(parent), list(peek.attributes_of(parent).items())
    ):
        if type(name) is str and name not in ("_modules", "__dict__", "__closure__"):
            yield f".{name}", value
    if frameworks.role_of(parent) is Role.MODEL:
        for name, layer in layers_of(parent).items():
            yield f"[{name}]" if str.isdecimal(name) else f".{name}", layer
    elif peek.is_a(parent, BaseException):
        for name in "__traceback__", "__context__", "__cause__", "args":
            yield f".{name}", vars(BaseException)[name].__get__(parent)
    elif type(parent) is GeneratorType and (frame := parent.gi_frame):
        for name, value in peek.locals_of(frame).items():
            yield f".<local variable {name}>", value
    elif type(parent) is FunctionType:
        yield ".__defaults__", parent.__defaults__
        for name, cell in zip(parent.__code__.co_freevars, parent.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield f".<closure variable {name}>", cell.cell_contents


def _text_of(key: Any, is_inside_a_tuple: bool = False) -> str:
    """`repr` is used only for built-in types, as any other's would be the program's code."""
    kind = type(key)
    if kind is str:
        shown = key if len(key) <= LONGEST_KEY else key[:LONGEST_KEY] + "..."
        return json.dumps(shown, ensure_ascii=False)
    if key is None or kind is bool or kind is float or (kind is int and key.bit_length() <= 128):
        return repr(key)
    if kind is tuple and 1 < len(key) <= 4 and not is_inside_a_tuple:
        return ", ".join(_text_of(each, is_inside_a_tuple=True) for each in key)
    return _label_of(key)
