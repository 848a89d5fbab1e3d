"""Gathers what the page of `spillway html` shows. page.js draws it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..analysis import source
from ..analysis.sites import Site, Sites
from ..analysis.verdict import Judgement, judge
from ..model.report import LAYERS, Held, Layer, Report, summed
from ..model.stacks import Stack
from ..text import printable
from . import holder_words, ranks, verdict_words
from .findings import further_findings, message_of
from .site_rows import layers_to_list
from .verdict_words import Finding


class Views:
    """What the page can show. Ranks share their stacks, so those are listed once."""

    def __init__(self, sites: Sites, started: float) -> None:
        self._sites, self._started = sites, started
        self._numbers: dict[tuple[Site, Site], int] = {}
        self._by_id: dict[int, int] = {}
        self._views: list[dict[str, Any]] = []

    def data(self) -> Any:
        """Each stack is listed without libraries' frames and with them, as indices of `places`."""
        places = dict.fromkeys(place for forms in self._numbers for site in forms for place in site)
        indices = {place: at for at, place in enumerate(places)}
        return _as_text(
            {
                "places": [
                    [each.function, each.where, source.line_at((each,), self._started)]
                    for each in places
                ],
                "stacks": [
                    [[indices[place] for place in reversed(site)] for site in forms]
                    for forms in self._numbers
                ],
                "views": self._views,
            }
        )

    def add_report(self, report: Report) -> None:
        judgement = judge(report)
        leading = verdict_words.paragraphs(judgement.verdict, report, self._sites)
        further = further_findings(judgement, self._sites)
        if report.holders:
            title = holder_words.title(report)
            further = [Finding(title, list(map(holder_words.described, report.holders))), *further]
        view = self._view([judgement], report.summary, leading, further)
        for device in report.devices:
            name = f"device {device.ordinal}"
            on = f" on {name}" * (len(report.devices) > 1)
            tensors = device.tensors.timeline if device.tensors else []
            view["timelines"].append(
                {
                    "name": name,
                    "samples": device.memory.timeline or tensors,
                    "tensors": tensors if device.memory.timeline else [],
                }
            )
            view["pages"] += [[page.pool + on, *page[1:]] for page in device.pages]
            view["pagesInAll"] += sum(pool.pages for pool in device.pools.values())
            view["streams"] += [[f"{each}{on}", *stream] for each, stream in device.streams]
        view["events"] = [[each.seconds, each.kind, message_of(each)] for each in report.events]
        if fullest := judgement.verdict.device:
            view["moments"] = self._moments(fullest.tensors or fullest.memory)

    def add_job(self, reports: Sequence[Report]) -> None:
        """Each rank's own view has its pages, streams and moments."""
        judgements = [judge(report) for report in reports]
        leading = ranks.job_verdict(judgements, self._sites)
        further = ranks.job_findings(judgements, self._sites)
        view = self._view(judgements, ranks.summary(reports), leading, further)
        view["isJob"] = True
        view["timelines"] = [
            {
                "name": f"{report.label}, device {device.ordinal}",
                "samples": device.memory.timeline,
                "tensors": [],
            }
            for report in reports
            for device in report.devices
        ]

    def _number_of(self, stack: Stack) -> int:
        if id(stack) not in self._by_id:
            forms = self._sites.by_path(stack), self._sites.with_library_frames(stack)
            self._by_id[id(stack)] = self._numbers.setdefault(forms, len(self._numbers))
        return self._by_id[id(stack)]

    def _moments(self, layer: Layer) -> dict[str, Any] | None:
        """What each stack held at the fullest moment of each period."""
        rows = [
            [self._number_of(each.stack), *each.at_period_peak] for each in layer.history.stacks
        ]
        return (
            {"seconds": list(layer.history.seconds), "sites": rows}
            if rows and layer.sites
            else None
        )

    def _rows(self, layers: Sequence[Layer]) -> list[list[int]]:
        parts: dict[int, list[Held]] = {}
        for stack, held in (each for layer in layers for each in layer.sites):
            parts.setdefault(self._number_of(stack), []).append(held)
        sums = {number: summed(each, Held) for number, each in parts.items()}
        return [
            [number, each.at_peak, each.leaked, each.in_use, each.grown]
            for number, each in sums.items()
        ]

    def _view(
        self,
        judgements: Sequence[Judgement],
        title: str,
        leading: list[Finding],
        further: list[Finding],
    ) -> dict[str, Any]:
        reports = [each.report for each in judgements]
        layers = {name: layers_to_list(reports, name) for name in LAYERS}
        shown = (site for each in layers.values() for site in self._sites.held(each))
        sizes = {}
        for _, verdict, _ in judgements:
            if total := verdict.device and verdict.device.bytes["total"]:
                sizes[total] = "the device's size"
            if verdict.room:
                sizes.setdefault(verdict.room, "what the job had")
        view = {
            "title": title,
            "command": reports[0].command,
            "verdict": leading,
            "findings": further,
            "notes": self._sites.notes(shown),
            "hasEnded": all(report.reason == "exit" for report in reports),
            "grows": any(growth.bytes for each in judgements for _, growth in each.growths),
            "sizes": sorted(
                {name: size for size, name in sorted(sizes.items(), reverse=True)}.items()
            ),
            "sites": {name: self._rows(each) for name, each in layers.items()},
            **{name: [] for name in ("timelines", "events", "pages", "streams")},
            "pagesInAll": 0,
        }
        self._views.append(view)
        return view


def _as_text(value: Any) -> Any:
    """Spells out the control characters in every string."""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {name: _as_text(each) for name, each in value.items()}
    return [_as_text(each) for each in value] if isinstance(value, (list, tuple)) else value
