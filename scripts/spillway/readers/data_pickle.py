"""Reads a pickle that holds only plain data, at a cost that is linear in its length.

`pickle.Unpickler` can be told to load no global, but it hashes any key that a file gives it. A
deeply nested tuple then overflows the C stack, a tuple that shares its parts takes exponential
time, and numbers with one hash take quadratic time. None of that can be caught or interrupted. So
this reader accepts only text as a key, and has no sets.
"""

from __future__ import annotations

import re
import struct
import sys
from typing import Any

# The opcodes of protocols 2 to 5 that make plain data. `pickletools` describes each of them.
MARK, STOP, PROTO, FRAME = b"(.\x80\x95"
MEMOIZE, BINPUT, LONG_BINPUT, BINGET, LONG_BINGET = b"\x94qrhj"
BININT1, BININT2, BININT, LONG1, BINFLOAT = b"KMJ\x8aG"
SHORT_BINUNICODE, BINUNICODE, SHORT_BINBYTES, BINBYTES = b"\x8cXCB"
EMPTY_DICT, SETITEM, SETITEMS, EMPTY_LIST, APPEND, APPENDS = b"}su]ae"
TUPLE, TUPLE1, TUPLE2, TUPLE3 = b"t\x85\x86\x87"
CONSTANTS = dict(zip(b"N\x88\x89)", [None, True, False, ()]))
GLOBAL, STACK_GLOBAL = b"c\x93"

_REFERENCE = re.compile(rb"h.|j....", re.DOTALL)  # BINGET or LONG_BINGET, with its index
_REFERENCES = re.compile(rb"(?:h.|j....){4,1000}", re.DOTALL)
_unsigned, _signed, _double = (struct.Struct(each).unpack_from for each in ("<I", "<i", ">d"))


def loads(content: bytes) -> Any:
    """Raises `ValueError` for a damaged pickle, and for one that holds anything but plain data.

    Parts of the result may be shared or may contain themselves, so the caller must not hash, print
    or compare them whole.
    """
    try:
        return _run(content)
    except (IndexError, struct.error):
        raise ValueError("it is truncated, or refers to a value that it doesn't hold") from None


def _run(content: bytes) -> Any:
    """This is one loop with the commonest opcodes first, as a call for each would be far slower."""
    stack: list[Any] = []  # the values since the last MARK
    outer: list[list[Any]] = []  # the values before each MARK that is still open
    memo: list[Any] = []
    runs: dict[bytes, list[Any]] = {}
    at = 0
    while True:
        code = content[at]
        at += 1
        if code == LONG_BINGET:
            stack.append(memo[_unsigned(content, at)[0]])
            at += 4
        elif code == BINGET:
            stack.append(memo[content[at]])
            at += 1
        elif code == MEMOIZE:
            memo.append(stack[-1])
        elif code == MARK:
            outer.append(stack)
            # Much of a snapshot is lists of references to frames, and the same lists recur.
            if stack and type(stack[-1]) is list and (run := _REFERENCES.match(content, at)):
                if (known := runs.get(run[0])) is None:
                    known = runs[run[0]] = _look_up(run[0], memo)
                stack, at = known.copy(), run.end()
            else:
                stack = []
        elif code == LONG1:
            start, at = at + 1, at + 1 + content[at]
            stack.append(int.from_bytes(content[start:at], "little", signed=True))
        elif code == BININT1:
            stack.append(content[at])
            at += 1
        elif code == EMPTY_DICT:
            stack.append({})
        elif code == SETITEMS:
            items, stack = stack, outer.pop()
            _set_items(stack[-1], items)
        elif code == EMPTY_LIST:
            stack.append([])
        elif code == APPENDS:
            items, stack = stack, outer.pop()
            _append(stack[-1], items)
        elif code == BININT:
            stack.append(_signed(content, at)[0])
            at += 4
        elif code == SHORT_BINUNICODE:
            start, at = at + 1, at + 1 + content[at]
            stack.append(_text(content[start:at]))
        elif code == BININT2:
            stack.append(content[at] | content[at + 1] << 8)
            at += 2
        elif code in (TUPLE1, TUPLE2, TUPLE3):
            stack.append(tuple(_pop(stack, code - TUPLE1 + 1)))
        elif code in (BINUNICODE, SHORT_BINBYTES, BINBYTES):
            start = at + (1 if code == SHORT_BINBYTES else 4)
            at = start + int.from_bytes(content[at:start], "little")
            value = content[start:at]
            stack.append(_text(value) if code == BINUNICODE else value)
        elif code in (BINPUT, LONG_BINPUT):
            index = content[at] if code == BINPUT else _unsigned(content, at)[0]
            if index != len(memo):
                raise ValueError("its values are numbered out of order")
            memo.append(stack[-1])
            at += 1 if code == BINPUT else 4
        elif code in CONSTANTS:
            stack.append(CONSTANTS[code])
        elif code == APPEND:
            items = _pop(stack, 1)
            _append(stack[-1], items)
        elif code == SETITEM:
            items = _pop(stack, 2)
            _set_items(stack[-1], items)
        elif code == TUPLE:
            items, stack = stack, outer.pop()
            stack.append(tuple(items))
        elif code == BINFLOAT:
            stack.append(_double(content, at)[0])
            at += 8
        elif code in (PROTO, FRAME):
            at += 1 if code == PROTO else 8
        elif code == STOP:
            return stack[-1]
        elif code in (GLOBAL, STACK_GLOBAL):
            raise ValueError("it names a class or a function, and a snapshot holds only data")
        else:
            raise ValueError(f"the opcode {code:#04x} at byte {at - 1:,} is not for plain data")


def _look_up(references: bytes, memo: list[Any]) -> list[Any]:
    return [memo[int.from_bytes(each[1:], "little")] for each in _REFERENCE.findall(references)]


def _text(encoded: bytes) -> str:
    """Equal texts become one object, so that comparing two long ones takes no time."""
    return sys.intern(encoded.decode("utf-8", "surrogatepass"))


def _pop(stack: list[Any], count: int) -> list[Any]:
    if len(stack) < count:
        raise IndexError(count)
    items = stack[-count:]
    del stack[-count:]
    return items


def _append(target: Any, items: list[Any]) -> None:
    if type(target) is not list:
        raise ValueError("it appends to something that is not a list")
    target += items


def _set_items(target: Any, items: list[Any]) -> None:
    if type(target) is not dict or len(items) % 2:
        raise ValueError("its keys and values don't make a dictionary")
    pairs = iter(items)
    for key in pairs:
        if type(key) is not str:
            raise ValueError("a key of a dictionary is not text")
        target[key] = next(pairs)
