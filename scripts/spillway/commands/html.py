"""`spillway html`: one page that needs no network."""

from __future__ import annotations

import argparse
import importlib.util
import json
import re
from pathlib import Path

from ..analysis.sites import Sites, add_naming_options
from ..errors import CommandError
from ..installation import PACKAGE
from ..progress import Progress
from ..readers.report_set import read_all
from ..render import ranks
from ..render.output import write_output
from ..render.page_data import Views


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway html", description="Draw reports as one HTML page that needs no network."
    )
    parser.add_argument(
        "reports",
        nargs="+",
        metavar="REPORT",
        help="This is a report, a folder of reports, or a memory snapshot that PyTorch wrote.",
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="PAGE", help="Write the page to this file."
    )
    add_naming_options(parser)
    options = parser.parse_args(arguments)

    if (plotly := find_plotly()) is None:
        raise CommandError("the page needs Plotly; get it with: python3 -m pip install plotly")
    reports = read_all(options.reports, pictures=True)
    views = Views(Sites(reports, options), min(each.started for each in reports))
    in_order = sorted(reports, key=lambda each: (each.rank or 0, each.process, -each.seconds))
    with Progress("drawing reports") as progress:
        if ranks.are_one_job(reports):
            views.add_job(ranks.latest_of_each(reports))
        for report in progress.over(in_order):
            views.add_report(report)
        data = json.dumps(views.data(), separators=(",", ":"))

    # With no "<" in it, no name can end the script that holds the data.
    parts = {
        "DATA": data.replace("<", r"\u003c"),
        "PLOTLY": plotly.read_text(encoding="utf-8").replace("</script", r"<\/script"),
        "SCRIPT": (PACKAGE / "render/page.js").read_text(encoding="utf-8"),
    }
    template = (PACKAGE / "render/page.html").read_text(encoding="utf-8")
    page = re.sub(r"@([A-Z]+)@", lambda match: parts[match[1]], template)
    write_output(page, options.output, [report.file for report in reports])


def find_plotly() -> Path | None:
    """`make` puts it beside this file. Otherwise Python's package of that name has it."""
    package = importlib.util.find_spec("plotly")
    folders = package.submodule_search_locations or [] if package else []
    places = PACKAGE, *(Path(folder, "package_data") for folder in folders)
    return next(filter(Path.is_file, (place / "plotly.min.js" for place in places)), None)
