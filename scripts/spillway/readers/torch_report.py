"""Turns a memory snapshot of PyTorch's into a report, which then has only tensors."""

from __future__ import annotations

import itertools
from collections import defaultdict

from ..errors import CommandError
from ..model.report import (
    DEVICE,
    TENSORS,
    Device,
    Event,
    Growth,
    Layer,
    Report,
    Sample,
    SiteTable,
    Stack,
)
from ..text import size
from .torch_snapshot import Change, History

MOST_SAMPLES = 256
PART_OF_THE_RUN = (
    "the snapshot's history starts after the program did, so the peak is that of the part which it "
    "covers; call torch.cuda.memory._record_memory_history() first, with a large max_entries"
)


def report_of_snapshot(histories: list[History], file: str) -> Report:
    times = [change.microseconds for each in histories for change in each.changes] or [0]
    start = min(filter(None, times), default=0)
    try:
        devices = [_device(each, start) for each in histories]
    except OverflowError:
        raise CommandError(f"{file}: a damaged snapshot: its sizes don't add up") from None
    return Report(
        file=file,
        reason="snapshot",
        ended_by="",
        command=file,
        host="",
        pid=0,
        rank=None,
        ranks=None,
        run="",
        seconds=(max(times) - start) / 1e6,
        started=start / 1e6,
        frameworks=["PyTorch"],
        notes=[] if all(each.is_whole for each in histories) else [PART_OF_THE_RUN],
        devices=devices,
        pinned=None,
        events=[
            _failure(one, each.device, start) for each in histories for one in each.failures[:3]
        ],
    )


def _failure(request: Change, device: int, start: int) -> Event:
    message = f"PyTorch ran out of memory on device {device}, asking for {size(request.size)}"
    seconds = max(request.microseconds - start, 0) / 1e6
    return Event(seconds, "oom", device, message, "", [], request.stack)


def _device(history: History, start: int) -> Device:
    live = list(
        itertools.accumulate(0 if each.address is None else each.size for each in history.changes)
    )
    reserved = list(
        itertools.accumulate(each.size if each.address is None else 0 for each in history.changes)
    )
    peak = max(live, default=0)
    sites = _sites(history.changes, live.index(peak) if live else 0)
    stride = len(live) // MOST_SAMPLES + 1
    timeline = [
        Sample(
            seconds=max(history.changes[min(at + stride, len(live)) - 1].microseconds - start, 0)
            / 1e6,
            low=min(live[at : at + stride]),
            in_use=max(live[at : at + stride]),
            reserved=max(0, *reserved[at : at + stride]),
            spilled=0,
        )
        for at in range(0, len(live), stride)
    ]
    requests, blocks, in_use = (sum(held[at] for _, held in sites) for at in range(3))
    ordinal, held_now, most_held = history.device, history.cache.reserved, max([0, *reserved])
    figures = {"in_use": held_now, "in_use_peak": most_held}
    figures |= {"reserved": held_now, "reserved_peak": most_held}
    return Device(
        ordinal=ordinal,
        name="",
        spill_tier="",
        requests=0,
        refusals=len(history.failures),
        driver_allocs=0,
        bytes=defaultdict(int, figures),
        pools={},
        calls={},
        streams=[],
        pages=[],
        traffic=None,
        memory=Layer(
            DEVICE, ordinal, 0, 0, held_now, most_held, 0, Growth(), SiteTable(), [], held_now
        ),
        tensors=Layer(
            TENSORS, ordinal, requests, blocks, in_use, peak, 0, Growth(), sites, timeline
        ),
        tensor_cache=history.cache,
    )


def _sites(changes: list[Change], peak_at: int) -> SiteTable:
    stacks: dict[int, Stack] = {}
    figures: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0, 0, 0])  # as `Held` starts
    made_by: dict[int, int] = {}
    at_peak: dict[int, int] = {}
    for at, (_, address, change, stack) in enumerate(changes):
        if address is not None and change > 0:
            stacks[id(stack)], made_by[address] = stack, id(stack)
        if address is not None and change:
            site = figures[made_by[address]]
            site[0] += change > 0
            site[1] += 1 if change > 0 else -1
            site[2] += change
            site[3] = max(site[3], site[2])
        if at == peak_at:
            at_peak = {key: site[2] for key, site in figures.items()}
    return SiteTable.of(
        [(stacks[key], (*site, at_peak.get(key, 0), 0, 0)) for key, site in figures.items()]
    )
