"""The reports that a command line names, where a folder stands for those in it."""

from __future__ import annotations

import gc
import os
import re
import sys
from collections.abc import Sequence

from ..errors import CommandError
from ..model.report import Report
from ..progress import Progress
from ..text import printable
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
            for file in progress.over(_files_in(name)) if is_folder else [stand_in_for(name)]:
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


def stand_in_for(name: str) -> str:
    """Only a report at exit gets the name that was asked for. If a signal has ended the job, its
    last report has a number, as in `run.2.json`, and any `run.json` is an earlier job's."""
    folder, (stem, extension) = os.path.dirname(name), os.path.splitext(os.path.basename(name))
    numbered = re.compile(rf"{re.escape(stem)}\.(\d{{1,9}}){re.escape(extension)}")
    try:
        siblings = [
            (each.stat().st_mtime_ns, int(found[1]), os.path.join(folder, each.name))
            for each in os.scandir(folder or ".")
            if (found := numbered.fullmatch(each.name))
        ]
        if not siblings or (os.path.exists(name) and not _is_of_a_later_job(max(siblings), name)):
            return name
    except (OSError, CommandError):
        return name  # Reading it will say what is wrong.
    latest = max(siblings)[2]
    why = "is an earlier job's" if os.path.exists(name) else "was not written"
    print(printable(f"spillway: {name} {why}, so this is {latest}"), file=sys.stderr)
    return latest


def _is_of_a_later_job(sibling: tuple[int, int, str], name: str) -> bool:
    if not os.path.isfile(name) or sibling[0] <= os.stat(name).st_mtime_ns:
        return False
    named, other = read_report(name), read_report(sibling[2])
    is_the_same_job = (other.rank, other.command) == (named.rank, named.command)
    return (
        other.reason != "exit" and is_the_same_job and other.started > named.started + named.seconds
    )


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
