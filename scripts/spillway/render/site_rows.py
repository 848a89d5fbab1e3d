"""Which call sites `show` lists, and in what order."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from ..analysis.sites import Site, Sites
from ..analysis.verdict import Judgement
from ..model import caches
from ..model.report import DEVICE, LAYERS, PINNED, TENSORS, Held, Layer, Report, SiteTable
from ..model.stacks import Stack, is_recorded


class Table(NamedTuple):
    layer: str
    grows: bool
    rows: list[tuple[Site, Held]]


def title_of(layer: str, by: str = "line") -> str:
    of_what = {TENSORS: " of tensors", PINNED: " of pinned memory"}.get(layer, "")
    return ("Range" if by == "range" else "Call site") + of_what


def _is_beside_the_cache(stack: Stack, held: Held) -> bool:
    return not caches.is_of_a_cache(stack, DEVICE) if is_recorded(stack) else held.leaked > 0


def layers_to_list(reports: Sequence[Report], name: str) -> list[Layer]:
    """Where PyTorch's tensors are known, the segments that they lie in would only repeat them."""
    layers = []
    for report in reports:
        for layer in report.layers(name):
            if name == DEVICE and report.main_layer == TENSORS:
                others = [
                    (stack, held)
                    for stack, held in layer.sites
                    if _is_beside_the_cache(stack, held)
                ]
                layer = layer._replace(sites=SiteTable.of(others))
            layers.append(layer)
    return layers


def site_tables(
    judgements: Sequence[Judgement], sites: Sites, options: argparse.Namespace
) -> list[Table]:
    """In a layer that grows, what has grown most comes first."""
    reports = [each.report for each in judgements]
    growing = {layer.name for each in judgements for layer, growth in each.growths if growth.bytes}
    tables = []
    for name in [options.layer] if options.layer else LAYERS:
        if options.layer:
            layers = [layer for report in reports for layer in report.layers(name)]
        else:
            layers = layers_to_list(reports, name)
        held = sites.held(layers, sites.by_range if options.by == "range" else sites.by_line)
        rows = sorted(held.items(), key=lambda row: _weight(row[1], name in growing), reverse=True)
        tables.append(Table(name, name in growing, rows))
    return tables


def _weight(held: Held, by_growth: bool) -> tuple[int, ...]:
    return held.grown * by_growth, max(held.in_use, held.at_peak, held.leaked), held.peak
