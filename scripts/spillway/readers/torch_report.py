"""Turns a memory snapshot of PyTorch's into a report, which then has only tensors."""

from __future__ import annotations

import itertools
from collections import defaultdict

from ..errors import CommandError
from ..model.history import Timeline, overall_of
from ..model.report import (
    DEVICE,
    TENSORS,
    Device,
    Event,
    Layer,
    Report,
    Sample,
    Shortage,
    SiteTable,
)
from ..text import size
from .torch_history import evidence_of
from .torch_snapshot import Failure, History

MOST_SAMPLES = 256
PART_OF_THE_RUN = (
    "the snapshot's history starts after the program did, so the peak shown covers only the "
    "recorded part of the run; call torch.cuda.memory._record_memory_history() at the start of the "
    "program, with a large max_entries"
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
        events=[_failure(one, each, start) for each in histories for one in each.failures[:3]],
    )


def _failure(failure: Failure, history: History, start: int) -> Event:
    """A snapshot doesn't have the device's size, but says how much of it was free."""
    request, before = failure.request, history.changes[: failure.after]
    reserved = max(sum(each.size for each in before if each.address is None), 0)
    live = sum(each.size for each in before if each.address is not None)
    message = (
        f"PyTorch ran out of memory on device {history.device}, asking for {size(request.size)}"
    )
    seconds = max(request.microseconds - start, 0) / 1e6
    shortage = Shortage(
        live=reserved, limit=reserved + failure.device_free, beside_tensors=max(reserved - live, 0)
    )
    return Event(seconds, "oom", history.device, message, [], request.stack, request.size, shortage)


def _device(history: History, start: int) -> Device:
    live = list(
        itertools.accumulate(0 if each.address is None else each.size for each in history.changes)
    )
    reserved = list(
        itertools.accumulate(each.size if each.address is None else 0 for each in history.changes)
    )
    peak = max(live, default=0)
    sites, evidence = evidence_of(history.changes, live, start)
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
    gains = [max(each.size, 0) * (each.address is not None) for each in history.changes]
    ends = [min(at + stride, len(live)) - 1 for at in range(0, len(live), stride)]
    made, gained = (list(itertools.accumulate(each)) for each in (map(bool, gains), gains))
    columns = Timeline(
        [each.seconds for each in timeline],
        [made[end] for end in ends],
        [gained[end] for end in ends],
        [each.low for each in timeline],
        [each.in_use for each in timeline],
    )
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
            DEVICE, ordinal, 0, 0, held_now, most_held, 0, SiteTable(), [], cache=held_now
        ),
        tensors=Layer(
            TENSORS,
            ordinal,
            requests,
            blocks,
            in_use,
            peak,
            0,
            sites,
            timeline,
            evidence,
            overall_of(columns, in_use),
        ),
        tensor_cache=history.cache._replace(reserved_peak=most_held),
    )
