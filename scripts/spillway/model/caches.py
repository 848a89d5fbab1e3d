"""Tells what a framework keeps in its own cache from what the program has failed to free."""

from __future__ import annotations

import functools
import re

from .report import DEVICE, Device, Layer, Report, SiteTable, Stack

# Every request of these comes from a cache. PyTorch pins host memory in its other libraries.
OF_DEVICE_MEMORY = r"/libc10_cuda|/cupy/cuda/|/libtensorflow_|/xla_cuda_plugin"
MODULES = {DEVICE: re.compile(OF_DEVICE_MEMORY)}
ANY_MODULE = re.compile(rf"{OF_DEVICE_MEMORY}|/libtorch_")
RMM_POOL = re.compile(r"3rmm.*(pool|arena|fixed_size)_memory_resource")


@functools.cache
def is_of_a_cache(stack: Stack, layer: str) -> bool:
    module = MODULES.get(layer, ANY_MODULE)
    return any(
        module.search(frame.module) or RMM_POOL.search(frame.symbol)
        for frame in stack
        if frame.kind == "native"
    )


def set_apart(report: Report) -> Report:
    """Fills in each layer's `cache`, and takes it out of what an exit report counts as leaked."""
    if not report.frameworks:
        return report
    pinned = report.pinned and _of_layer(report.pinned, report, 0, not report.pinned.sites)
    devices = [_of_device(device, report) for device in report.devices]
    return report._replace(devices=devices, pinned=pinned)


def _of_device(device: Device, report: Report) -> Device:
    # Under its async backend PyTorch has no cache, and frees each tensor itself.
    is_async = any(call.requests for name, call in device.calls.items() if name.endswith("Async"))
    unseen = set(report.frameworks) - ({"PyTorch"} if device.tensors or is_async else set())
    known = device.tensor_cache.reserved if device.tensor_cache else 0
    memory = device.memory
    if unseen or device.tensors:
        memory = _of_layer(memory, report, known, bool(unseen) and not memory.sites)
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
    """Without sites to tell them apart, all that is live may be a cache's."""
    sites, of_sites, has_ended = [], 0, report.reason == "exit"
    for stack, held in layer.sites:
        if is_of_a_cache(stack, layer.name):
            of_sites += held.in_use
            held = held._replace(leaked=max(held.leaked - held.in_use * has_ended, 0))
        sites.append((stack, held))
    cache = layer.in_use if may_be_all else min(max(known, of_sites), layer.in_use)
    leaked = max(layer.leaked - cache * has_ended, 0)
    return layer._replace(cache=cache, leaked=leaked, sites=SiteTable.of(sites))
