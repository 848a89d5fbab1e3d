"""Stacks as they were recorded, before their native frames have names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

Answer = TypeVar("Answer")


class Frame(NamedTuple):
    """For Python, `module` is the file and `offset` the line. For a range, `symbol` is its name."""

    module: str = ""
    build_id: str = ""
    stamp: str = ""
    offset: int = 0
    symbol: str = ""
    kind: str = "native"  # or python, backward, range, unrecorded or no_python
    framework: str = ""  # set if the module is a framework's allocator
    text: str = ""  # the line's text, if `module` is a notebook's cell


Stack = tuple[Frame, ...]  # innermost first


def is_recorded(stack: Stack) -> bool:
    """It isn't for memory from before stacks started, or for the sum of the lightest sites."""
    return bool(stack) and stack[0].kind != "unrecorded"


def is_unrecorded(stack: Stack) -> bool:
    """Whether it stands for memory from before stacks started."""
    return bool(stack) and stack[0].kind == "unrecorded"


def python_frames_of(stack: Stack) -> Stack:
    return tuple(frame for frame in stack if frame.kind == "python")


def once_for_each_stack(function: Callable[[Stack], Answer]) -> Callable[[Stack], Answer]:
    """The readers share equal stacks, and a stack's id is much quicker to hash than its frames."""
    answers: dict[int, tuple[Stack, Answer]] = {}  # The stack is kept, so its id stays its own.

    @functools.wraps(function)
    def remembered(stack: Stack) -> Answer:
        if id(stack) not in answers:
            answers[id(stack)] = stack, function(stack)
        return answers[id(stack)][1]

    return remembered


@once_for_each_stack
def without_ranges(stack: Stack) -> Stack:
    """An NVTX range for each step of a loop splits one piece of code into many stacks."""
    return tuple(frame for frame in stack if frame.kind != "range")
