"""Reads the pickle of `torch.cuda.memory._dump_snapshot`, and runs nothing that it names."""

from __future__ import annotations

import bisect
import contextlib
import functools
import gc
import io
import os
import pickle
import resource
import signal
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..errors import CommandError
from ..model.report import TensorCache
from ..model.stacks import Frame, Stack
from . import data_pickle

LARGEST_SNAPSHOT = 256 << 20
MOST_MEMORY = 3 << 30
MOST_DEVICES = 128  # PyTorch keeps a device's number in a signed byte.

# PyTorch rounds each size up to the first, and leaves no free block of the second or less behind a
# tensor that is larger than that.
ALIGNMENT, SMALL = 512, 1 << 20


class Change(NamedTuple):
    """A tensor is made, or with a negative size freed. With no address, the cache changes."""

    microseconds: int
    address: int | None
    size: int
    stack: Stack = ()


class Failure(NamedTuple):
    """A request that ran out of memory."""

    request: Change
    after: int  # the number of changes before it
    device_free: int


class History(NamedTuple):
    """Of one device. Its changes start with all that was there before PyTorch's record does."""

    device: int
    changes: list[Change]
    cache: TensorCache
    is_whole: bool
    failures: list[Failure]


def is_snapshot(stream: io.BufferedReader) -> bool:
    return stream.peek(1).startswith(pickle.PROTO)


def read_snapshot(stream: io.BufferedReader, file: str) -> list[History]:
    content = stream.read(LARGEST_SNAPSHOT + 1)
    too_large = CommandError(
        f"{file}: larger than a snapshot can be ({LARGEST_SNAPSHOT >> 20} MiB, and "
        f"{MOST_MEMORY >> 30} GiB once read), or damaged; record one with a smaller max_entries"
    )
    if len(content) > LARGEST_SNAPSHOT:
        raise too_large
    gc.disable()  # Its passes over millions of new objects would triple the time.
    packed = os.path.getsize(file) if file != "-" and os.path.isfile(file) else len(content)
    allowance = _Allowance.for_lengths(len(content), packed)
    try:
        with _memory_within(allowance.memory), _cpu_time_within(allowance.cpu_seconds):
            return _histories(data_pickle.loads(content), allowance)
    except MemoryError:
        raise too_large from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        # The last three come from a field that is missing, or is of the wrong type.
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CommandError(
            f"{file}: not a PyTorch memory snapshot, or a damaged one: {why[:200]}"
        ) from None


class _Allowance(NamedTuple):
    """What reading a snapshot may cost. Each figure is well above what a real one needs.

    A pickle can refer to one of its parts many times, so a short file can describe a vast snapshot.
    """

    memory: int
    cpu_seconds: float
    records: int  # blocks and entries of the history
    stack_text: int  # the characters in all distinct stacks, which `html` and `export` write out

    @classmethod
    def for_lengths(cls, length: int, packed: int) -> _Allowance:
        """`packed` is the length on disk, as a few hundred bytes can unpack to 256 MiB."""
        return cls(
            memory=min(MOST_MEMORY, (64 << 20) + 64 * length),
            cpu_seconds=2 + min(2 * length, 50 * packed) / 1e6,
            records=length,
            stack_text=(4 << 20) + 64 * length,
        )


@contextlib.contextmanager
def _cpu_time_within(seconds: float) -> Iterator[None]:
    """Stops what no count reveals, such as addresses that collide in the tables of `_Replay`."""

    def give_up(*_: object) -> NoReturn:
        raise ValueError(
            "it takes far longer to read than its size explains; if it is compressed, decompress "
            "it first"
        )

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@contextlib.contextmanager
def _memory_within(more: int) -> Iterator[None]:
    """Each byte of a pickle can make an object, so a long one could fill the host's memory."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + more
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError("a size, an address or a time is not a whole number, or is out of range")
    return value


def _histories(snapshot: Any, allowance: _Allowance) -> list[History]:
    """`torch.cuda.memory_snapshot()` gives the segments alone."""
    segments = snapshot if isinstance(snapshot, list) else snapshot["segments"]
    traces = [] if isinstance(snapshot, list) else snapshot.get("device_traces", [])
    if sum(map(len, traces)) + sum(len(each["blocks"]) for each in segments) > allowance.records:
        raise ValueError(
            "it repeats the same data so often that it would expand far beyond its size"
        )
    by_device: defaultdict[int, list[Any]] = defaultdict(list)
    for segment in segments:
        by_device[_count(segment.get("device", 0))].append(segment)
    devices = sorted({*by_device, *(at for at, trace in enumerate(traces) if trace)})
    if devices and devices[-1] >= MOST_DEVICES:
        raise ValueError(
            f"it has a device {devices[-1]}, but PyTorch's device numbers end at {MOST_DEVICES - 1}"
        )
    stacks = _Stacks(allowance.stack_text)
    return [
        _Replay(by_device[each], traces[each] if each < len(traces) else [], stacks).history(each)
        for each in devices
    ]


class _Stacks:
    """Python's frames alone, as a snapshot has no build ids for the rest."""

    def __init__(self, most_text: int) -> None:
        self._text_left = most_text
        # PyTorch shares the dictionary of each frame, and sometimes a whole list of them.
        self._by_list: dict[int, Stack] = {}
        self._by_frames: dict[tuple[int, ...], Stack] = {}
        self._shared: dict[Stack, Stack] = {}
        self._is_autograd = functools.cache(lambda name: "autograd::Engine" in name)

    def of(self, owner: Any) -> Stack:
        # PyTorch 2.0 keeps a block's frames in its history, whose first entry is the latest.
        frames = owner.get("frames") or (owner.get("history") or [{}])[0].get("frames") or ()
        if (stack := self._by_list.get(id(frames))) is None:
            if (stack := self._by_frames.get(ids := tuple(map(id, frames)))) is None:
                stack = self._by_frames[ids] = self._share(self._read(frames))
            self._by_list[id(frames)] = stack
        return stack

    def _read(self, frames: Any) -> Stack:
        stack = tuple(
            Frame(each["filename"], "", "", _line(each["line"]), _name(each["name"]), "python")
            for each in frames
            if each["filename"].endswith((".py", ">")) or each["name"] == "<module>"
        )
        # A compiled backward pass runs Python, but none of the user's.
        is_backward = any(self._is_autograd(_name(each["name"])) for each in frames) or (
            stack and stack[-1].module.endswith("torch/autograd/function.py")
        )
        if is_backward:
            return (*stack, Frame(kind="backward"))
        return stack or (Frame(kind="no_python"),)

    def _share(self, stack: Stack) -> Stack:
        if (shared := self._shared.setdefault(stack, stack)) is stack:
            self._text_left -= sum(len(frame.module) + len(frame.symbol) for frame in stack)
            if self._text_left < 0:
                raise ValueError(
                    "it repeats the same data so often that it would expand far beyond its size"
                )
        return shared


def _name(value: Any) -> str:
    if type(value) is not str:
        raise ValueError("the name of a function is not text")
    return value


def _line(value: Any) -> int:
    """A line that no file can have becomes 0. Huge numbers could give many stacks one hash."""
    if type(value) is not int:
        raise ValueError("the line of a frame is not a whole number")
    return value if 0 <= value < 1 << 32 else 0


class _Replay:
    """Works out the size of each tensor's block, which is what PyTorch's own figures count.

    The record has only the size that was asked for, and may have lost its oldest entries.
    """

    def __init__(self, segments: list[Any], trace: list[Any], stacks: _Stacks) -> None:
        self._segments, self._trace, self._stacks = segments, trace, stacks
        self._is_expandable = any(each.get("is_expandable") for each in segments) or any(
            entry["action"] == "segment_map" for entry in trace
        )
        self._edges: list[int] = []  # where a large block starts or a segment ends, in order
        self._sizes: dict[int, int] = {}

    def history(self, device: int) -> History:
        start = _count(self._trace[0].get("time_us", 0)) if self._trace else 0
        changes = self._what_was_there(start)
        is_whole, failures = not changes, []
        for entry in self._trace:
            action, size = entry["action"], _count(entry.get("size", 0))
            time, address = _count(entry.get("time_us", 0)), _count(entry.get("addr", 0))
            if action == "alloc":
                self._add_edge(address, size > SMALL)
                changes.append(self._made(time, address, size, entry))
            elif action in ("free_requested", "free") and address in self._sizes:
                changes.append(Change(time, address, -self._sizes.pop(address)))
            elif action == "free_completed":
                self._remove_edge(address, size > SMALL)
            elif action in ("segment_alloc", "segment_map"):
                self._add_edge(address + size)
                changes.append(Change(time, None, size))
            elif action in ("segment_free", "segment_unmap"):
                self._remove_edge(address + size)
                changes.append(Change(time, None, -size))
            elif action == "oom":
                request = Change(time, None, size, self._stacks.of(entry))
                failures.append(Failure(request, len(changes), _count(entry.get("device_free", 0))))
        return History(device, changes, self._cache(), is_whole, failures)

    def _what_was_there(self, time: int) -> list[Change]:
        """What the record frees without having made it, or never mentions."""
        first: dict[tuple[bool, int], Any] = {}
        reserved = sum(_count(each["total_size"]) for each in self._segments)
        for entry in self._trace:
            action = entry["action"]
            if action.startswith(("alloc", "free", "segment_")):
                first.setdefault((action.startswith("segment_"), _count(entry["addr"])), entry)
            if action.startswith("segment_"):
                reserved += _count(entry["size"]) * (-1 if action[8:] in ("alloc", "map") else 1)
        changes = [Change(time, None, reserved)] if reserved > 0 else []
        for segment in self._segments:
            if (True, address := _count(segment["address"])) not in first:
                self._edges.append(address + segment["total_size"])
            for block in segment["blocks"]:
                size = _count(block["size"])
                if block["state"] == "active_allocated" and (False, address) not in first:
                    self._edges += [address] * (size > SMALL)
                    changes.append(Change(time, address, size, self._stacks.of(block)))
                address += size
        freed = []
        for (_, address), entry in first.items():
            if entry["action"] == "segment_free":
                self._edges.append(address + entry["size"])
            elif entry["action"].startswith("free"):
                self._edges += [address] * (_count(entry["size"]) > SMALL)
                freed += [entry] * (entry["action"] != "free_completed")
        self._edges.sort()
        return changes + [self._made(time, each["addr"], each["size"], each) for each in freed]

    def _made(self, time: int, address: int, asked: int, entry: Any) -> Change:
        size = max(-(-asked // ALIGNMENT), 1) * ALIGNMENT
        above = bisect.bisect_left(self._edges, address + size)
        if size > SMALL and not self._is_expandable and above < len(self._edges):
            whole = self._edges[above] - address
            size = whole if whole - size <= SMALL else size
        self._sizes[address] = size
        return Change(time, address, size, self._stacks.of(entry))

    def _add_edge(self, address: int, matters: bool = True) -> None:
        if matters and not self._is_expandable:
            bisect.insort(self._edges, address)

    def _remove_edge(self, address: int, matters: bool = True) -> None:
        at = bisect.bisect_left(self._edges, address)
        if matters and self._edges[at : at + 1] == [address]:
            del self._edges[at]

    def _cache(self) -> TensorCache:
        reserved = cached = fragmented = 0
        for segment in self._segments:
            blocks, total = segment["blocks"], segment["total_size"]
            live = sum(each["size"] for each in blocks if each["state"] == "active_allocated")
            reserved += total
            cached += 0 if live else total
            fragmented += max(total - live, 0) if live else 0
        return TensorCache(reserved, cached, fragmented, self._is_expandable)
