"""Reads a report, and checks its figures on the way."""

from __future__ import annotations

import functools
import itertools
import shlex
from collections.abc import Callable
from typing import Any, cast

from ..model import caches
from ..model.history import History, Overall, StackHistory, Timeline, overall_of
from ..model.report import (
    DEVICE,
    GAUGES,
    PINNED,
    TENSORS,
    Call,
    Device,
    Event,
    Holder,
    Layer,
    Neighbour,
    Page,
    Pool,
    Report,
    Sample,
    Shortage,
    SiteTable,
    Stream,
    StreamName,
    Swaps,
    TensorCache,
    Traffic,
)
from ..model.stacks import Frame, Stack
from . import migration
from .report_json import Record, read_record
from .text_file import open_unpacked
from .torch_report import report_of_snapshot
from .torch_snapshot import is_snapshot, read_snapshot

POOLS = ["small", "adaptive", "exclusive", "persistent", "dedicated", "async", "spill", "unpooled"]
SHARE = "host_share_estimate"
BYTES = [*GAUGES, *(f"{name}_peak" for name in GAUGES), "total", "free", "outside", "leaked"]
LATER_BYTES = [
    "native",
    "native_cached",
    "allowed",
    "idle",
    "stranded",
    "brought_back",
    "sent_back",
]
LATER_IN_SITES = {"bytes_in_use_peak", "bytes_grown", "bytes_near_peak", "repeat_length"}
IN_SITES = [  # as in `Held`
    "requests",
    "number_allocs",
    *(f"bytes_{name}" for name in ("in_use", "in_use_peak", "at_peak", "leaked", "grown")),
    "bytes_near_peak",
    "repeat_length",
]
IN_HISTORIES = [  # as in `StackHistory`
    *("requests", "last_request", "bytes_kept", "bytes_near_peak", "blocks_near_peak"),
    *("rises", "climb_length", "repeat_length"),
]
FOR_EACH_PERIOD = ["bytes_low", "blocks_low", "bytes_at_period_peak"]

# The library writes 32 and 64. The judge's time grows with their product.
MOST_PERIODS, MOST_HISTORIES = 256, 256


def read_report(file: str, pictures: bool = False) -> Report:
    """It may be a snapshot of PyTorch's. Without `pictures`, timelines and pages go unread."""
    with open_unpacked(file) as stream:
        if is_snapshot(stream):
            return report_of_snapshot(read_snapshot(stream, file), file)
        record = read_record(stream, file)
    return report_of(record, file, pictures)


def report_of(record: Record, file: str, pictures: bool) -> Report:
    return caches.set_apart(_Reader(record, pictures).report(file))


class _Reader:
    def __init__(self, report: Record, pictures: bool) -> None:
        self._report = report
        self._pictures = pictures
        self._frameworks: Callable[[str], str] = migration.framework_of
        if report.has("framework_modules"):
            names = report.record("framework_modules")
            self._frameworks = names.text_or_empty
        self._table = [frame_of(each, self._frameworks) for each in self._list("frame_table")]

    def report(self, file: str) -> Report:
        report, process = self._report, self._report.record("process")
        sites = self._sites_by_device()
        devices = [self._device(each, sites) for each in report.records("devices")]
        events = [self._event(each) for each in report.records("events")]
        settings = report.record("settings") if report.has("settings") else Record({}, file)
        return Report(
            file=file,
            reason=report.text("reason"),
            ended_by=report.text_or_empty("ended_by"),
            command=shlex.join(process.texts("command")),
            host=process.text("host"),
            pid=process.count("pid"),
            rank=process.count("rank") if process.has("rank") else None,
            ranks=process.count("ranks") if process.has("ranks") else None,
            run=process.text_or_empty("run"),
            seconds=process.number("seconds"),
            started=process.number("started") if process.has("started") else 0,
            frameworks=report.texts("frameworks") if report.has("frameworks") else [],
            notes=report.texts("notes") if report.has("notes") else [],
            devices=devices,
            pinned=self._ledger(PINNED, None, report) if report.has(PINNED) else None,
            events=events,
            host_peak=(
                report.record("host_memory").count("bytes_held_peak")
                if report.has("host_memory")
                else 0
            ),
            pool=settings.text_or_empty("SPILLWAY_POOL").strip().lower(),
            has_initial_pool=settings.text_or_empty("SPILLWAY_INITIAL_POOL_SIZE") not in ("", "0"),
            shares=settings.text_or_empty("SPILLWAY_SHARE").strip().lower() == "on",
            is_cut_short=_is_cut_short(events, devices),
            holders=tuple(map(_holder, self._list("holders"))),
            holders_seconds=report.number("holders_seconds") if report.has("holders") else 0,
        )

    def _list(self, name: str) -> list[Record]:
        return self._report.records(name) if self._report.has(name) else []

    def _device(self, device: Record, sites: dict[int, SiteTable]) -> Device:
        ordinal = device.count("ordinal")

        def its(name: str) -> list[Record]:
            return [each for each in self._list(name) if each.count("device") == ordinal]

        figures = {name: device.count(f"bytes_{name}") for name in BYTES}
        figures |= {name: device.count_or_zero(f"bytes_{name}") for name in LATER_BYTES}
        pools = {name: _pool(pool) for name, pool in _pools(device).items()}
        memory = Layer(
            DEVICE,
            ordinal,
            device.count("requests"),
            sum(pool.blocks for pool in pools.values()),
            figures["in_use"],
            figures["in_use_peak"],
            figures["leaked"],
            sites.get(ordinal, SiteTable()),
            [_sample(each) for each in its("timeline")] if self._pictures else [],
            history := self._history(device),
            _overall(self._report, ordinal, _kept(history, figures["in_use"], figures["leaked"])),
            device.count_or_zero(migration.STEADY_GROWTH),
        )
        has_tensors = device.has(TENSORS)
        return Device(
            ordinal=ordinal,
            name=device.text("name"),
            spill_tier=device.text("spill_tier"),
            requests=memory.requests,
            refusals=device.count_or_zero("refusals"),
            driver_allocs=device.count("driver_allocs"),
            bytes=figures,
            pools=pools,
            calls=_calls(device.record("calls")) if device.has("calls") else {},
            streams=[_stream(each) for each in its("streams")],
            pages=[_page(each) for each in its("pages")] if self._pictures else [],
            traffic=self._traffic(device, its("sites")) if device.has(SHARE) else None,
            memory=memory,
            tensors=self._ledger(TENSORS, ordinal, device) if has_tensors else None,
            tensor_cache=_tensor_cache(device.record(TENSORS)) if has_tensors else None,
            swaps=_swaps(device.record("swaps")) if device.has("swaps") else None,
        )

    def _ledger(self, name: str, device: int | None, owner: Record) -> Layer:
        ledger = owner.record(name)
        return Layer(
            name=name,
            device=device,
            requests=ledger.count("requests"),
            blocks=ledger.count("number_allocs"),
            in_use=ledger.count("bytes_in_use"),
            peak=ledger.count("bytes_in_use_peak"),
            leaked=ledger.count("bytes_leaked"),
            sites=self._sites(ledger),
            timeline=[_sample(each) for each in ledger.records("timeline")]
            if self._pictures
            else [],
            history=(history := self._history(ledger)),
            steady_growth=ledger.count_or_zero(migration.STEADY_GROWTH),
            overall=_overall(ledger, None, _kept(history, ledger.count("bytes_in_use"))),
        )

    def _sites(self, owner: Record) -> SiteTable:
        figures = owner.counts_of_each("sites", IN_SITES, LATER_IN_SITES)
        # Most stacks of a job's later ranks have been checked, and need no `Record`.
        known = [
            None if "stack" in site else _checked_stacks.get(id(site.get("frames")))
            for site in owner.items("sites")
        ]
        stacks = [each[1] for each in known if each]
        if len(stacks) < len(known):
            stacks = [self._stack(site) for site in owner.records("sites")]
        return SiteTable(stacks, figures)

    def _sites_by_device(self) -> dict[int, SiteTable]:
        if not self._report.has("sites"):
            return {}
        sites = self._sites(self._report)
        devices = self._report.counts_of_each("sites", ["device"], {"device"})
        if len(set(devices)) == 1:
            return {devices[0]: sites}
        rows: dict[int, list[tuple[Stack, tuple[int, ...]]]] = {}
        for device, stack, row in zip(devices, sites.stacks, sites.rows()):
            rows.setdefault(device, []).append((stack, row))
        return {device: SiteTable.of(its_own) for device, its_own in rows.items()}

    def _history(self, owner: Record) -> History:
        if not owner.has("stack_history"):
            return History()
        history = owner.record("stack_history")
        allocations = history.counts("allocations")
        if len(allocations) > MOST_PERIODS or len(history.items("stacks")) > MOST_HISTORIES:
            raise history.error("has more periods or stacks than a history can")
        stacks = [
            StackHistory(
                self._stack(each),
                *map(each.count, IN_HISTORIES),  # type: ignore[arg-type]
                *(each.counts(name, len(allocations)) for name in FOR_EACH_PERIOD),
            )
            for each in history.records("stacks")
        ]
        return History(history.times("seconds", len(allocations)), allocations, stacks)

    def _traffic(self, device: Record, sites: list[Record]) -> Traffic:
        shares = [(self._stack(site), site.fraction(SHARE)) for site in sites if site.has(SHARE)]
        advises_use = device.text_or_empty("advised_placement") == "use"
        by_use = device.fraction(f"{SHARE}_by_use")
        return Traffic(device.fraction(SHARE), by_use, shares, advises_use)

    def _event(self, event: Record) -> Event:
        return Event(
            seconds=event.number("seconds"),
            kind=event.text("kind"),
            device=event.count("device"),
            message=event.text("message"),
            explanation=event.texts("explanation") if event.has("explanation") else [],
            stack=self._stack(event) if event.has("frames") else (),
            bytes=event.count_or_zero("bytes"),
            shortage=_shortage(event.record("figures")) if event.has("figures") else None,
            neighbours=tuple(
                Neighbour(each.count("pid"), each.text("command"), each.count("bytes"))
                for each in (event.records("neighbours") if event.has("neighbours") else [])
            ),
        )

    def _stack(self, owner: Record) -> Stack:
        if owner.has("stack"):
            indices = owner.indices("stack", len(self._table))
            frames = tuple(map(self._table.__getitem__, indices))
            key = tuple(map(id, frames))  # Frames are shared for good, and slow to hash.
            if key not in _stacks_by_frames:
                _stacks_by_frames[key] = _shared(frames)
            return _stacks_by_frames[key]
        parsed = owner.items("frames")
        if id(parsed) not in _checked_stacks:
            if len(_checked_stacks) == MOST_CHECKED_STACKS:
                _checked_stacks.clear()
            stack = tuple(frame_of(each, self._frameworks) for each in owner.records("frames"))
            _checked_stacks[id(parsed)] = parsed, _shared(stack)
        return _checked_stacks[id(parsed)][1]


# By the id of a parsed list, which reports share. It is kept so that the id stays its own.
_checked_stacks: dict[int, tuple[list[Any], Stack]] = {}
MOST_CHECKED_STACKS = 16384
_stacks_by_frames: dict[tuple[int, ...], Stack] = {}


@functools.cache
def _shared(value: Any) -> Any:
    """The first object that was equal to it. A job's ranks then share their frames and stacks."""
    return value


def _holder(holder: Record) -> Holder:
    figures = holder.count("bytes"), holder.count("tensors")
    return Holder(holder.text("path"), *figures, holder.text("kind"), holder.text("where"))


def _swaps(swaps: Record) -> Swaps:
    paces = (swaps.number(name) if swaps.has(name) else 0 for name in ("pace_before", "pace_after"))
    return Swaps(next(paces), next(paces), swaps.count("trials_undone"))


def _tensor_cache(tensors: Record) -> TensorCache:
    return TensorCache(
        reserved=tensors.count("bytes_reserved"),
        cached=tensors.count("bytes_cached"),
        fragmented=tensors.count("bytes_fragmented"),
        is_expandable=tensors.is_set("expandable_segments"),
        reserved_peak=max(
            tensors.counts_of_each("timeline", ["bytes_reserved_peak"], set()), default=0
        ),
        gradients=tensors.count_or_zero("bytes_gradients"),
        gradients_at_peak=tensors.count_or_zero("bytes_gradients_at_peak"),
        beside_at_peak=tensors.count_or_zero("bytes_beside_at_peak"),
    )


def _kept(history: History, *at_least: int) -> int:
    return max(sum(each.kept for each in history.stacks), *at_least)


def _overall(owner: Record, device: int | None, kept: int) -> Overall:
    """`device` picks the samples of one device from the report's own timeline."""
    if not owner.has("timeline"):
        return Overall()
    fields = ["device", "allocations", "bytes_allocated", "bytes_in_use_low", "bytes_in_use_peak"]
    names = fields if device is not None else fields[1:]
    figures = owner.counts_of_each("timeline", names, {"allocations", "bytes_allocated"})
    columns: list[Any] = [figures[at :: len(names)] for at in range(len(names))]
    columns.insert(len(names) - 4, owner.times_of_each("timeline", "seconds"))
    if device is not None:
        is_its = [each == device for each in columns.pop(0)]
        columns = [list(itertools.compress(column, is_its)) for column in columns]
    return overall_of(Timeline(*columns), kept)


def _shortage(figures: Record) -> Shortage:
    sizes = ["in_use", *Shortage._fields[1:-2]]
    return Shortage._make(
        [
            *(figures.count_or_zero(f"bytes_{name}") for name in sizes),
            figures.count_or_zero("slices"),
            figures.is_set("fits_without_pools"),
        ]
    )


def _is_cut_short(events: list[Event], devices: list[Device]) -> bool:
    """Whether the program made hardly any request after one of them was refused."""
    for device in devices:
        history = (device.tensors or device.memory).overall.history
        refusals = [
            each for each in events if each.device == device.ordinal and each.kind != "spill"
        ]
        if refusals and (len(history.seconds) < 3 or refusals[-1].seconds >= history.seconds[-3]):
            return True
    return False


def _pools(owner: Record) -> dict[str, Record]:
    """Later releases may add pools, and fields that are none."""
    pools = owner.record("pools")
    return {name: pools.record(name) for name in [*POOLS, *pools.names_of_objects_with("usage")]}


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


def _sample(sample: Record) -> Sample:
    fields = ["bytes_in_use_low", *(f"bytes_{name}_peak" for name in GAUGES)]
    return Sample(sample.number("seconds"), *map(sample.count, fields))


def _page(page: Record) -> Page:
    return Page(page.text("pool"), page.count("bytes"), page.count("bytes_used"), page.text("map"))


def frame_of(frame: Record, frameworks: Callable[[str], str]) -> Frame:
    """A kind that a later release has added is shown by its name."""
    kind = frame.text("kind") if frame.has("kind") else "native"
    if kind == "python":
        file, text = frame.text_or_empty("cell") or frame.text("file"), frame.text_or_empty("text")
        found = Frame(file, "", "", frame.count("line"), frame.text("function"), kind, text=text)
    elif kind != "native":
        found = Frame(symbol=frame.text_or_empty("name"), kind=kind)
    else:
        stamp = frame.text_or_empty("stamp")
        module, build_id = frame.text("module"), frame.text("build_id")
        place = frame.count("offset"), frame.text("symbol")
        found = Frame(module, build_id, stamp, *place, framework=frameworks(module))
    return cast(Frame, _shared(found))
