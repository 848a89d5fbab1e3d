"""Tells what a framework holds for the program from what the program has failed to free."""

from __future__ import annotations

import re

from .report import DEVICE, Device, Layer, Report, SiteTable
from .stacks import Stack, is_recorded, once_for_each_stack

# RMM has plain resources too, whose memory is the program's to free.
RMM_POOL = re.compile(r"3rmm.*(pool|arena|fixed_size)_memory_resource")


@once_for_each_stack
def _passes_through_an_allocator(stack: Stack) -> bool:
    return any(
        frame.framework not in ("", "RMM") or RMM_POOL.search(frame.symbol)
        for frame in stack
        if frame.kind == "native"
    )


def is_of_a_cache(stack: Stack, layer: str) -> bool:
    """PyTorch pins host memory in other libraries than that of its device allocator."""
    return _passes_through_an_allocator(stack) or (
        layer != DEVICE and any("/libtorch_" in frame.module for frame in stack)
    )


def hides_its_arrays(device: Device, report: Report) -> bool:
    """Whether a framework serves the program from a pool whose inside Spillway can't see.

    On a stream-ordered allocator each array is a request of its own.
    """
    in_streams = sum(call.requests for name, call in device.calls.items() if name.endswith("Async"))
    return bool(report.frameworks) and not device.tensors and 2 * in_streams <= device.requests


def set_apart(report: Report) -> Report:
    """Fills in each layer's `cache`, and takes it out of what an exit report counts as leaked."""
    if not report.frameworks:
        return report
    pinned = report.pinned and _of_layer(report.pinned, report, 0, may_be_all=True)
    devices = [_of_device(device, report) for device in report.devices]
    return report._replace(devices=devices, pinned=pinned)


def _of_device(device: Device, report: Report) -> Device:
    known = device.tensor_cache.reserved if device.tensor_cache else 0
    unseen = set(report.frameworks) - ({"PyTorch"} if device.tensors else set())
    memory = _of_layer(device.memory, report, known, may_be_all=bool(unseen))
    # What Python leaves at exit is PyTorch's own, such as workspaces. A leak shows as growth.
    tensors = device.tensors and device.tensors._replace(
        leaked=0,
        sites=SiteTable.of(
            [(each, held._replace(leaked=0)) for each, held in device.tensors.sites]
        ),
    )
    figures = device.bytes | {"leaked": memory.leaked}
    return device._replace(memory=memory, tensors=tensors, bytes=figures)


def _of_layer(layer: Layer, report: Report, known: int, may_be_all: bool) -> Layer:
    """`known` is the size of PyTorch's cache. With `may_be_all` there is another of unknown size,
    and all memory without a stack is taken for part of that."""
    has_ended = report.reason == "exit"
    recorded = [(stack, held) for stack, held in layer.sites if is_recorded(stack)]
    of_sites = sum(held.in_use for stack, held in recorded if is_of_a_cache(stack, layer.name))
    without_stacks = max(layer.in_use - sum(held.in_use for _, held in recorded), 0)
    cache = min(max(known, of_sites + without_stacks * may_be_all), layer.in_use)
    sites = []
    for stack, held in layer.sites:
        if is_recorded(stack):
            cached = held.in_use * is_of_a_cache(stack, layer.name)
        else:
            cached = min(held.in_use, max(cache - of_sites, 0))
        sites.append((stack, held._replace(leaked=max(held.leaked - cached * has_ended, 0))))
    leaked = max(layer.leaked - cache * has_ended, 0)
    return layer._replace(cache=cache, leaked=leaked, sites=SiteTable.of(sites))
