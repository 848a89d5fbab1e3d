"""A report's figures, checked as they are read. docs/reports.md defines them."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from .report_json import Record, read_record

Figures = TypeVar("Figures", "Pool", "Stream", "Held", "Call")


class Frame(NamedTuple):
    module: str
    build_id: str
    stamp: str
    offset: int
    symbol: str


Stack = tuple[Frame, ...]


class Held(NamedTuple):
    """What a call site has asked for and holds."""

    requests: int = 0
    blocks: int = 0
    in_use: int = 0
    peak: int = 0
    at_peak: int = 0
    leaked: int = 0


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


def summed(figures: Iterable[Figures], kind: type[Figures]) -> Figures:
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
    timeline: list[Sample]
    pages: list[Page]
    traffic: Traffic | None


class Event(NamedTuple):
    seconds: float
    kind: str
    device: int
    message: str
    cause: str
    explanation: list[str]
    stack: Stack


class Report(NamedTuple):
    reason: str
    ended_by: str  # a call or a signal, if the report is of the program's end
    command: str
    host: str
    pid: int
    rank: int | None
    run: str
    seconds: float
    started: float
    notes: list[str]
    devices: list[Device]
    sites: list[tuple[int, Stack, Held]]  # each with its device
    events: list[Event]

    @property
    def process(self) -> tuple[str, int, str]:
        return self.host, self.pid, self.run

    @property
    def label(self) -> str:
        where = f"pid {self.pid} on {self.host}"
        return where if self.rank is None else f"rank {self.rank} ({where})"

    @property
    def summary(self) -> str:
        rank = "" if self.rank is None else f", rank {self.rank}"
        return (
            f"pid {self.pid} on {self.host}{rank}; {self.reason} report after {self.seconds:.1f} s"
        )

    def total(self, field: str) -> int:
        return sum(device.bytes[field] for device in self.devices)


POOLS = ["small", "adaptive", "exclusive", "persistent", "dedicated", "async", "spill", "unpooled"]
SHARE = "host_share_estimate"
GAUGES = ["in_use", "reserved", "spilled"]
BYTES = [*GAUGES, *(f"{name}_peak" for name in GAUGES), "total", "free", "outside", "leaked"]
LATER_BYTES = ["native", "idle", "stranded", "risen", "brought_back", "sent_back"]


def _ended_by(report: Record) -> str:
    """Reports without the field knew only one signal."""
    if report.has("ended_by"):
        return report.text("ended_by")
    return {"exit": "exit", "term": "SIGTERM"}.get(report.text("reason"), "")


def read_report(file: str, pictures: bool = False) -> Report:
    """Without `pictures`, the timelines and the pages are left unread."""
    report = read_record(file)
    process = report.record("process")
    return Report(
        reason=report.text("reason"),
        ended_by=_ended_by(report),
        command=shlex.join(process.texts("command")),
        host=process.text("host"),
        pid=process.count("pid"),
        rank=process.count("rank") if process.has("rank") else None,
        run=process.text("run") if process.has("run") else "",
        seconds=process.seconds("seconds"),
        started=process.seconds("started") if process.has("started") else 0,
        notes=report.texts("notes") if report.has("notes") else [],
        devices=[_device(each, report, pictures) for each in report.records("devices")],
        sites=[_site(each) for each in report.records("sites")] if report.has("sites") else [],
        events=[_event(each) for each in report.records("events")],
    )


def _device(device: Record, report: Record, pictures: bool) -> Device:
    def its(name: str) -> list[Record]:
        entries = report.records(name) if report.has(name) else []
        return [each for each in entries if each.count("device") == device.count("ordinal")]

    return Device(
        ordinal=device.count("ordinal"),
        name=device.text("name"),
        spill_tier=device.text("spill_tier"),
        requests=device.count("requests"),
        refusals=device.count_or_zero("refusals"),
        driver_allocs=device.count("driver_allocs"),
        bytes={name: device.count(f"bytes_{name}") for name in BYTES}
        | {name: device.count_or_zero(f"bytes_{name}") for name in LATER_BYTES},
        pools={name: _pool(pool) for name, pool in _pools(device).items()},
        calls=_calls(device.record("calls")) if device.has("calls") else {},
        streams=[_stream(each) for each in its("streams")],
        timeline=[_sample(each) for each in its("timeline")] if pictures else [],
        pages=[_page(each) for each in its("pages")] if pictures else [],
        traffic=_traffic(device, its("sites")) if device.has(SHARE) else None,
    )


def _pools(owner: Record) -> dict[str, Record]:
    """Later releases may add pools, and fields that are none."""
    pools = owner.record("pools")
    return {name: pools.record(name) for name in [*POOLS, *pools.names_of_objects_with("usage")]}


def _traffic(device: Record, sites: list[Record]) -> Traffic:
    shares = [(_stack(site), site.fraction(SHARE)) for site in sites if site.has(SHARE)]
    return Traffic(device.fraction(SHARE), device.fraction(f"{SHARE}_by_use"), shares)


def _calls(calls: Record) -> dict[str, Call]:
    fields = ["requests", "bytes_in_use", "bytes_spilled", "bytes_spilled_peak"]
    names = calls.names_of_objects_with("requests")
    return {name: Call(*map(calls.record(name).count, fields)) for name in names}


def _pool(pool: Record) -> Pool:
    usage = pool.record("usage")
    return Pool(
        *map(usage.count, ["number_allocs", "bytes_in_use", "bytes_padding", "bytes_reserved"]),
        *map(pool.count, ["pages", "pages_peak", "largest_alloc"]),
    )


def _stream(stream: Record) -> tuple[StreamName, Stream]:
    usages = [pool.record("usage") for pool in _pools(stream).values()]
    return StreamName(stream.text("kind"), stream.count("id"), stream.text("name")), Stream(
        requests=stream.count("requests"),
        blocks=sum(usage.count("number_allocs") for usage in usages),
        in_use=sum(usage.count("bytes_in_use") for usage in usages),
        peak=stream.count("bytes_in_use_peak"),
    )


def _site(site: Record) -> tuple[int, Stack, Held]:
    held = Held(
        requests=site.count("requests"),
        blocks=site.count("number_allocs"),
        in_use=site.count("bytes_in_use"),
        peak=site.count_or_zero("bytes_in_use_peak"),
        at_peak=site.count("bytes_at_peak"),
        leaked=site.count("bytes_leaked"),
    )
    return site.count_or_zero("device"), _stack(site), held


def _sample(sample: Record) -> Sample:
    fields = ["bytes_in_use_low", *(f"bytes_{name}_peak" for name in GAUGES)]
    return Sample(sample.seconds("seconds"), *map(sample.count, fields))


def _page(page: Record) -> Page:
    return Page(page.text("pool"), page.count("bytes"), page.count("bytes_used"), page.text("map"))


def _event(event: Record) -> Event:
    return Event(
        seconds=event.seconds("seconds"),
        kind=event.text("kind"),
        device=event.count("device"),
        message=event.text("message"),
        cause=event.text("cause") if event.has("cause") else "",
        explanation=event.texts("explanation") if event.has("explanation") else [],
        stack=_stack(event) if event.has("frames") else (),
    )


# By the id of a parsed list, which reports share. It is kept so that the id stays its own.
_checked_stacks: dict[int, tuple[list[Any], Stack]] = {}


def _stack(owner: Record) -> Stack:
    parsed = owner.items("frames")
    if id(parsed) not in _checked_stacks:
        _checked_stacks[id(parsed)] = parsed, tuple(map(_frame, owner.records("frames")))
    return _checked_stacks[id(parsed)][1]


def _frame(frame: Record) -> Frame:
    return Frame(
        frame.text("module"),
        frame.text("build_id"),
        frame.text("stamp") if frame.has("stamp") else "",
        frame.count("offset"),
        frame.text("symbol"),
    )
