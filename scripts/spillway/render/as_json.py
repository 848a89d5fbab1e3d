"""What `--json` prints. docs/commands.md gives the shapes, which only ever gain fields."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable, Sequence
from typing import Any

from ..analysis.growth import Growth
from ..analysis.sites import Site, Sites
from ..analysis.verdict import Judgement
from ..model.report import Device, Held, Layer, Report
from . import advice, ranks
from .findings import all_findings, growths_to_tell
from .site_rows import site_tables
from .verdict_words import Finding, main_stack

VERSION = 1
BYTES = ["total", "in_use", "in_use_peak", "reserved", "reserved_peak", "spilled", "spilled_peak"]

Object = dict[str, Any]


def print_document(document: Object) -> None:
    """It is ASCII, so no name in it can drive a terminal."""
    print(json.dumps({"version": VERSION} | document, indent=1))


def of_site(site: Site) -> list[Object]:
    return [
        {
            "function": place.function,
            "file": place.file or None,
            "line": place.line or None,
            "module": place.module or None,
            "offset": place.offset if place.module and not place.line else None,
        }
        for place in site
    ]


def of_findings(found: Iterable[Finding]) -> list[Object]:
    return [{"text": each.text, "details": list(each.details)} for each in found]


def of_report(report: Report) -> Object:
    fields = "file", "reason", "command", "host", "pid", "rank", "seconds"
    return {name: getattr(report, name) for name in fields} | {
        "devices": [_of_device(device) for device in report.devices],
        "pinned": report.pinned and _of_layer(report.pinned),
    }


def of_show(
    series: Sequence[Sequence[Report]],
    judgements: Sequence[Judgement],
    is_job: bool,
    sites: Sites,
    options: argparse.Namespace,
) -> Object:
    """A job has its sites and findings once, and any other process has its own."""
    processes = []
    for (*earlier, report), judgement in zip(series, judgements):
        process = of_report(report) | {"earlier": [of_report(each) for each in earlier]}
        process["verdict"] = _of_verdict(judgement, sites)
        process["growth"] = [_of_growth(*each, sites) for each in growths_to_tell(judgement)]
        process["holders"] = [each._asdict() for each in report.holders]
        if not is_job:
            process["sites"] = _of_sites([judgement], sites, options)
            process["findings"] = of_findings(all_findings(judgement, sites))
        processes.append(process)
    gaps = ranks.missing([each.report for each in judgements])
    job = is_job and {
        "missing_ranks": [[gap.start, gap.stop - 1] for gap in gaps],
        "sites": _of_sites(judgements, sites, options),
        "findings": of_findings(
            ranks.job_verdict(judgements, sites) + ranks.job_findings(judgements, sites)
        ),
    }
    return {"processes": processes, "job": job or None}


def _of_verdict(judgement: Judgement, sites: Sites) -> Object:
    report, verdict, _ = judgement
    stack, _ = main_stack(verdict.stacks, sites)
    return {
        "cause": verdict.cause,
        "device": verdict.device and verdict.device.ordinal,
        "bytes_needed": verdict.needed,
        "bytes_wanted": verdict.wanted,
        "bytes_available": verdict.room,
        "bytes": verdict.bytes,
        "frames": of_site(sites.beneath(stack) + sites.by_stack(stack) if stack else ()),
        "roles": verdict.split and verdict.split.bytes,
        "neighbours": [each._asdict() for each in verdict.neighbours],
        "holders": [each._asdict() for each in verdict.holders],
        "advice": advice.step_for(verdict, report) or None,
        "missing": verdict.missing or None,
    }


def _of_device(device: Device) -> Object:
    tensors = device.tensors and _of_layer(device.tensors)
    if tensors and (cache := device.tensor_cache):
        tensors |= {"bytes_cached": cache.cached, "bytes_fragmented": cache.fragmented}
    return (
        {"ordinal": device.ordinal, "name": device.name, "refusals": device.refusals}
        | {f"bytes_{name}": device.bytes[name] for name in BYTES}
        | _of_layer(device.memory)
        | {"tensors": tensors}
    )


def _of_layer(layer: Layer) -> Object:
    return {
        "requests": layer.requests,
        "number_allocs": layer.blocks,
        "bytes_in_use": layer.in_use,
        "bytes_in_use_peak": layer.peak,
        "bytes_leaked": layer.leaked,
        "bytes_in_frameworks_caches": layer.cache,
    }


def _of_growth(layer: Layer, growth: Growth, sites: Sites) -> Object:
    stack, _ = main_stack(growth.stacks, sites)
    frames = of_site(sites.by_stack(stack) if stack else ())
    where = {"layer": layer.name, "device": layer.device}
    return where | {"verdict": growth.verdict, "bytes": growth.bytes, "frames": frames}


def _of_held(held: Held) -> Object:
    figures = {
        f"bytes_{name}": getattr(held, name) for name in ("in_use", "at_peak", "leaked", "grown")
    }
    return {"requests": held.requests, "number_allocs": held.blocks} | figures


def _of_sites(judgements: Sequence[Judgement], sites: Sites, options: argparse.Namespace) -> Object:
    return {
        table.layer: [
            _of_held(held) | {"frames": of_site(site)} for site, held in table.rows[: options.top]
        ]
        for table in site_tables(judgements, sites, options)
    }
