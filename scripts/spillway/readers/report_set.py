"""The reports that a command line names, where a folder stands for those in it."""

from __future__ import annotations

import gc
import os
import re
from collections.abc import Sequence

from ..errors import CommandError
from ..model.report import Report
from ..progress import Progress
from .report_file import read_report
from .report_json import NotAReport

REPORT_NAME = re.compile(
    r"[^.].*\.(json|pickle|pkl)(\.(gz|xz|bz2|zip))?", re.IGNORECASE | re.DOTALL
)


def read_each(names: Sequence[str], pictures: bool = False) -> tuple[list[Report], list[str]]:
    """Those that can be read, and a line for each that can't."""
    gc.disable()  # Its passes over the many reports already read would double the time.
    reports: list[Report] = []
    failures: list[str] = []
    with Progress("reading reports") as progress:
        for name in progress.over(names):
            is_folder, before = os.path.isdir(name), len(reports) + len(failures)
            for file in progress.over(_files_in(name)) if is_folder else [name]:
                try:
                    reports.append(read_report(file, pictures))
                except CommandError as error:
                    failures += () if is_folder and isinstance(error, NotAReport) else error.args
            if len(reports) + len(failures) == before:
                failures.append(f"{name}: there is no report in this folder")
    return reports, failures


def read_all(names: Sequence[str], pictures: bool = False) -> list[Report]:
    reports, failures = read_each(names, pictures)
    if failures:
        raise CommandError(*failures)
    return reports


def by_process(reports: Sequence[Report]) -> list[list[Report]]:
    """Each process's reports, the earliest first. The processes keep their order."""
    series: dict[object, list[Report]] = {}
    for report in reports:
        series.setdefault(report.file if report.is_snapshot else report.process, []).append(report)
    return [sorted(each, key=lambda report: report.seconds) for each in series.values()]


def _files_in(folder: str) -> list[str]:
    try:
        paths = (
            os.path.join(folder, each) for each in os.listdir(folder) if REPORT_NAME.fullmatch(each)
        )
        return sorted(filter(os.path.isfile, paths))
    except OSError as error:
        raise CommandError(f"can't read {folder}: {error.strerror}") from None
