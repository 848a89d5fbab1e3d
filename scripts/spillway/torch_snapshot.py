"""Reads the pickle of `torch.cuda.memory._dump_snapshot`, and runs nothing that it names."""

from __future__ import annotations

import bisect
import contextlib
import gc
import io
import pickle
import resource
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .errors import CommandError
from .report import Frame, Stack, TensorCache

LARGEST_SNAPSHOT = 256 << 20
MOST_MEMORY = 3 << 30

# PyTorch rounds each size up to the first, and leaves no free block of the second or less behind a
# tensor that is larger than that.
ALIGNMENT, SMALL = 512, 1 << 20


class Change(NamedTuple):
    """A tensor is made, or with a negative size freed. With no address, the cache changes."""

    microseconds: int
    address: int | None
    size: int
    stack: Stack = ()


class History(NamedTuple):
    """Of one device. Its changes start with all that was there before PyTorch's record does."""

    device: int
    changes: list[Change]
    cache: TensorCache
    is_whole: bool
    failures: list[Change]  # requests that ran out of memory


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
    try:
        with _memory_within(min(MOST_MEMORY, (64 << 20) + 64 * len(content))):
            return _histories(_DataOnly(io.BytesIO(content)).load(), len(content))
    except MemoryError:
        raise too_large from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CommandError(
            f"{file}: not a memory snapshot of PyTorch's, or a damaged one: {why[:200]}"
        ) from None


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and a snapshot holds only data")


@contextlib.contextmanager
def _memory_within(more: int) -> Iterator[None]:
    """A few bytes of a pickle can ask for gigabytes."""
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
        raise ValueError("a size, an address or a time is no whole number, or is out of range")
    return value


def _histories(snapshot: Any, length: int) -> list[History]:
    """`torch.cuda.memory_snapshot()` gives the segments alone."""
    segments = snapshot if isinstance(snapshot, list) else snapshot["segments"]
    traces = [] if isinstance(snapshot, list) else snapshot.get("device_traces", [])
    if sum(map(len, traces)) + sum(len(each["blocks"]) for each in segments) > length:
        raise ValueError("it repeats its own parts")
    by_device: defaultdict[int, list[Any]] = defaultdict(list)
    for segment in segments:
        by_device[_count(segment.get("device", 0))].append(segment)
    devices = sorted({*by_device, *(at for at, trace in enumerate(traces) if trace)})
    stacks = _Stacks()
    return [
        _Replay(by_device[each], traces[each] if each < len(traces) else [], stacks).history(each)
        for each in devices
    ]


class _Stacks:
    """Python's frames alone, as a snapshot has no build ids for the rest."""

    def __init__(self) -> None:
        self._by_list: dict[int, Stack] = {}
        self._shared: dict[Stack, Stack] = {}

    def of(self, owner: Any) -> Stack:
        frames = owner.get("frames") or ()
        if id(frames) not in self._by_list:
            stack = tuple(
                Frame(each["filename"], "", "", _count(each["line"]), each["name"] + "", "python")
                for each in frames
                if each["filename"].endswith((".py", ">")) or each["name"] == "<module>"
            )
            is_backward = not stack and any("autograd::Engine" in each["name"] for each in frames)
            stack = stack or (Frame(kind="backward" if is_backward else "unrecorded"),)
            self._by_list[id(frames)] = self._shared.setdefault(stack, stack)
        return self._by_list[id(frames)]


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
                failures.append(Change(time, None, size, self._stacks.of(entry)))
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
