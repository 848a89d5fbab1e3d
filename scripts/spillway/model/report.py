"""A report's figures, as the commands use them. docs/reports.md defines them."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from .history import History, Overall
from .stacks import Stack

Figures = TypeVar("Figures", "Pool", "Stream", "Held", "Call")

# The three layers of memory. Tensors lie inside the device's, and are never added to it.
TENSORS, DEVICE, PINNED = LAYERS = "tensors", "device", "pinned"
GAUGES = ["in_use", "reserved", "spilled"]


class Held(NamedTuple):
    """What a call site has asked for and holds."""

    requests: int = 0
    blocks: int = 0
    in_use: int = 0
    peak: int = 0
    at_peak: int = 0
    leaked: int = 0
    grown: int = 0
    near_peak: int = 0
    repeat_length: int = 0


class SiteTable:
    """The call sites of one layer. A job has so many that their figures share one array."""

    WIDTH = len(Held._fields)

    def __init__(self, stacks: Iterable[Stack] = (), figures: Iterable[int] = ()) -> None:
        self.stacks = list(stacks)
        self._figures: Sequence[int] = array("Q", figures)

    @classmethod
    def of(cls, sites: Sequence[tuple[Stack, tuple[int, ...]]]) -> SiteTable:
        return cls((stack for stack, _ in sites), [each for _, row in sites for each in row])

    @classmethod
    def sum_of(cls, tables: Sequence[SiteTable]) -> SiteTable:
        """They must have the same stacks, in the same order."""
        total = cls(tables[0].stacks)
        total._figures = list(map(sum, zip(*(each._figures for each in tables))))
        return total

    def __len__(self) -> int:
        return len(self.stacks)

    def rows(self) -> Iterator[tuple[int, ...]]:
        """The fields of `Held`, for each stack."""
        return zip(*[iter(self._figures)] * self.WIDTH)

    def __iter__(self) -> Iterator[tuple[Stack, Held]]:
        return zip(self.stacks, map(Held._make, self.rows()))


class Pool(NamedTuple):
    blocks: int = 0
    in_use: int = 0
    padding: int = 0
    reserved: int = 0
    pages: int = 0
    pages_peak: int = 0
    largest: int = 0


class Stream(NamedTuple):
    requests: int = 0
    blocks: int = 0
    in_use: int = 0
    peak: int = 0


class Call(NamedTuple):
    """What one family of the driver's calls has allocated."""

    requests: int = 0
    in_use: int = 0
    spilled: int = 0
    spilled_peak: int = 0


def summed(figures: Iterable[tuple[int, ...]], kind: type[Figures]) -> Figures:
    return kind(*map(sum, zip(*figures)))


class StreamName(NamedTuple):
    kind: str
    id: int
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.id} ({self.name})"


class Sample(NamedTuple):
    """The three figures after `low` are the most within the sample."""

    seconds: float
    low: int
    in_use: int
    reserved: int
    spilled: int


class Page(NamedTuple):
    pool: str
    size: int
    used: int
    map: str


class Traffic(NamedTuple):
    """Estimates, as shares of the bytes that the device has used of late."""

    on_host: float
    by_use: float
    sites: list[tuple[Stack, float]]
    advises_use: bool


class Swaps(NamedTuple):
    """What placement by use has done. A pace is in launches a second, or 0 if it is unknown."""

    pace_before: float
    pace_after: float
    trials_undone: int


class Layer(NamedTuple):
    """What one device holds in one layer, or the process's pinned memory."""

    name: str
    device: int | None
    requests: int
    blocks: int
    in_use: int
    peak: int
    leaked: int  # without what a framework's cache holds
    sites: SiteTable
    timeline: list[Sample]
    history: History = History()
    overall: Overall = Overall()
    steady_growth: int = 0  # over the last half of the run, in a report without histories
    cache: int = 0  # of `in_use`, what a framework's cache holds

    @property
    def title(self) -> str:
        if self.name == PINNED:
            return "pinned host memory"
        return f"{'tensors' if self.name == TENSORS else 'memory'} on device {self.device}"


class TensorCache(NamedTuple):
    """PyTorch's. What is neither cached nor fragmented is live."""

    reserved: int
    cached: int
    fragmented: int
    is_expandable: bool
    reserved_peak: int = 0
    gradients: int = 0  # what the latest backward pass left behind
    gradients_at_peak: int = 0
    beside_at_peak: int = 0  # the device's other live bytes, at the tensors' peak


class Device(NamedTuple):
    ordinal: int
    name: str
    spill_tier: str
    requests: int
    refusals: int
    driver_allocs: int
    bytes: dict[str, int]  # by the field's name, less its prefix
    pools: dict[str, Pool]
    calls: dict[str, Call]
    streams: list[tuple[StreamName, Stream]]
    pages: list[Page]
    traffic: Traffic | None
    memory: Layer
    tensors: Layer | None
    tensor_cache: TensorCache | None
    swaps: Swaps | None = None


class Shortage(NamedTuple):
    """A device's bytes just before a request that it had no room for."""

    live: int = 0
    spilled: int = 0
    cached: int = 0
    stranded: int = 0
    padding: int = 0
    padding_in_modes: int = 0
    outside: int = 0
    limit: int = 0
    headroom: int = 0
    beside_tensors: int = 0
    slices: int = 0  # a count of blocks
    fits_without_pools: bool = False


class Neighbour(NamedTuple):
    """Another process on the device, with the bytes that it held or was asking for."""

    pid: int
    command: str
    bytes: int


class Event(NamedTuple):
    seconds: float
    kind: str
    device: int
    message: str
    explanation: list[str]
    stack: Stack
    bytes: int
    shortage: Shortage | None
    neighbours: tuple[Neighbour, ...] = ()


class Holder(NamedTuple):
    """A Python variable that keeps tensors alive. docs/python.md lists the kinds."""

    path: str
    bytes: int
    tensors: int
    kind: str
    where: str

    @property
    def is_leftover(self) -> bool:
        """Whether it is an old output of a notebook or a traceback, which no code still uses."""
        return self.kind in ("output", "traceback")


class Report(NamedTuple):
    file: str
    reason: str  # "snapshot" for one of PyTorch's
    ended_by: str  # a call or a signal, if the report is of the program's end
    command: str
    host: str
    pid: int
    rank: int | None
    ranks: int | None  # of the whole job
    run: str
    seconds: float
    started: float
    frameworks: list[str]
    notes: list[str]
    devices: list[Device]
    pinned: Layer | None
    events: list[Event]
    host_peak: int = 0  # the most host memory that spills have held
    pool: str = ""  # the value of SPILLWAY_POOL
    has_initial_pool: bool = False
    shares: bool = False  # SPILLWAY_SHARE
    is_cut_short: bool = False  # It ended on a request that was refused.
    holders: tuple[Holder, ...] = ()  # largest first
    holders_seconds: float = 0  # when they were found

    @property
    def ran_to_its_end(self) -> bool:
        return self.reason == "exit" and not self.is_cut_short

    @property
    def is_snapshot(self) -> bool:
        return self.reason == "snapshot"

    def layers(self, name: str | None = None) -> list[Layer]:
        """In the order of `LAYERS`."""
        found = [
            *(device.tensors for device in self.devices),
            *(device.memory for device in self.devices),
            self.pinned,
        ]
        return [each for each in found if each is not None and name in (None, each.name)]

    @property
    def main_layer(self) -> str:
        """The one that is nearest to the program's own code."""
        return TENSORS if self.layers(TENSORS) else DEVICE

    @property
    def process(self) -> tuple[str, int, str]:
        return self.host, self.pid, self.run

    @property
    def label(self) -> str:
        if self.is_snapshot:
            return self.file
        where = f"pid {self.pid} on {self.host}"
        return where if self.rank is None else f"rank {self.rank} ({where})"

    @property
    def summary(self) -> str:
        if self.is_snapshot:
            return f"PyTorch's memory snapshot, with {self.seconds:.1f} s of history"
        rank = "" if self.rank is None else f", rank {self.rank}"
        return (
            f"pid {self.pid} on {self.host}{rank}; {self.reason} report after {self.seconds:.1f} s"
        )

    def total(self, field: str) -> int:
        return sum(device.bytes[field] for device in self.devices)
