"""What `--json` prints. docs/commands.md gives the shapes, which only ever gain fields."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable, Sequence
from typing import Any

from ..analysis.sites import Site, Sites
from ..model.report import Device, Held, Layer, Report
from . import ranks
from .findings import Finding, findings, layers_to_judge
from .site_rows import site_tables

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
    series: Sequence[Sequence[Report]], is_job: bool, sites: Sites, options: argparse.Namespace
) -> Object:
    """A job has its sites and findings once, and any other process has its own."""
    processes, latest = [], [each[-1] for each in series]
    for *earlier, report in series:
        process = of_report(report) | {"earlier": [of_report(each) for each in earlier]}
        process["growth"] = [_of_growth(layer, sites) for layer in layers_to_judge(report)]
        if not is_job:
            process["sites"] = _of_sites([report], sites, options)
            process["findings"] = of_findings(findings(report, sites))
        processes.append(process)
    job = is_job and {
        "missing_ranks": [[gap.start, gap.stop - 1] for gap in ranks.missing(latest)],
        "sites": _of_sites(latest, sites, options),
        "findings": of_findings(ranks.job_findings(latest, sites)),
    }
    return {"processes": processes, "job": job or None}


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


def _of_growth(layer: Layer, sites: Sites) -> Object:
    verdict, grown, stack = layer.growth
    frames = of_site(sites.by_stack(stack))
    where = {"layer": layer.name, "device": layer.device}
    return where | {"verdict": verdict, "bytes": grown, "frames": frames}


def _of_held(held: Held) -> Object:
    figures = {
        f"bytes_{name}": getattr(held, name) for name in ("in_use", "at_peak", "leaked", "grown")
    }
    return {"requests": held.requests, "number_allocs": held.blocks} | figures


def _of_sites(reports: Sequence[Report], sites: Sites, options: argparse.Namespace) -> Object:
    return {
        table.layer: [
            _of_held(held) | {"frames": of_site(site)} for site, held in table.rows[: options.top]
        ]
        for table in site_tables(reports, sites, options)
    }
