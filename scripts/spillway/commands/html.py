"""`spillway html`: one page that needs no network. page.js draws what this gathers."""

from __future__ import annotations

import argparse
import importlib.util
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..analysis.sites import Site, Sites, add_naming_options
from ..errors import CommandError
from ..installation import PACKAGE
from ..model.report import LAYERS, Report
from ..progress import Progress
from ..readers.report_set import read_all
from ..render import ranks
from ..render.findings import Finding, findings
from ..render.output import write_output
from ..text import printable


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway html", description="Draw reports as one page that works offline."
    )
    parser.add_argument(
        "reports",
        nargs="+",
        metavar="REPORT",
        help="a report, a folder of them, or a memory snapshot of PyTorch's",
    )
    parser.add_argument("-o", "--output", required=True, metavar="PAGE", help="the file to write")
    add_naming_options(parser)
    options = parser.parse_args(arguments)

    if (plotly := find_plotly()) is None:
        raise CommandError("the page needs Plotly; get it with: python3 -m pip install plotly")
    reports = read_all(options.reports, pictures=True)
    views = Views(Sites(reports, options))
    in_order = sorted(reports, key=lambda each: (each.rank or 0, each.process, -each.seconds))
    with Progress("drawing reports") as progress:
        if ranks.are_one_job(reports):
            views.add_job(ranks.latest_of_each(reports))
        for report in progress.over(in_order):
            views.add_report(report)
        data = json.dumps(_as_text(views.data()), separators=(",", ":"))

    # With no "<" in it, no name can end the script that holds the data.
    parts = {
        "DATA": data.replace("<", r"\u003c"),
        "PLOTLY": plotly.read_text(encoding="utf-8").replace("</script", r"<\/script"),
        "SCRIPT": (PACKAGE / "render/page.js").read_text(encoding="utf-8"),
    }
    template = (PACKAGE / "render/page.html").read_text(encoding="utf-8")
    page = re.sub(r"@([A-Z]+)@", lambda match: parts[match[1]], template)
    write_output(page, options.output, [report.file for report in reports])


class Views:
    """What the page can show. Ranks share their sites, so those are listed once."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._numbers: dict[Site, int] = {}
        self._views: list[dict[str, Any]] = []

    def data(self) -> dict[str, Any]:
        stacks = [
            [[place.function, place.where] for place in reversed(site)] for site in self._numbers
        ]
        return {"stacks": stacks, "views": self._views}

    def add_report(self, report: Report) -> None:
        view = self._view([report], report.summary, findings(report, self._sites))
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
        view["events"] = [[each.seconds, each.kind, each.message] for each in report.events]

    def add_job(self, reports: Sequence[Report]) -> None:
        """Each rank's own view has its pages and streams."""
        view = self._view(reports, ranks.summary(reports), ranks.job_findings(reports, self._sites))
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

    def _view(self, reports: Sequence[Report], title: str, found: list[Finding]) -> dict[str, Any]:
        held = {
            name: self._sites.held(ranks.layers_of(reports, name), self._sites.by_path)
            for name in LAYERS
        }
        view = {
            "title": title,
            "command": reports[0].command,
            "findings": found,
            "notes": self._sites.notes(site for each in held.values() for site in each),
            "hasEnded": all(report.reason == "exit" for report in reports),
            "isSnapshot": reports[0].is_snapshot,
            "sites": {
                name: [
                    [
                        self._numbers.setdefault(site, len(self._numbers)),
                        *(each.at_peak, each.leaked, each.in_use, each.grown),
                    ]
                    for site, each in its_own.items()
                ]
                for name, its_own in held.items()
            },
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


def find_plotly() -> Path | None:
    """`make` puts it beside this file. Otherwise Python's package of that name has it."""
    package = importlib.util.find_spec("plotly")
    folders = package.submodule_search_locations or [] if package else []
    places = PACKAGE, *(Path(folder, "package_data") for folder in folders)
    return next(filter(Path.is_file, (place / "plotly.min.js" for place in places)), None)
