"""The reports that a command line names, where a folder stands for those in it."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Union

from ..errors import CommandError
from ..model.report import Report
from ..progress import Progress
from ..text import printable
from .report_file import read_report
from .report_json import NotAReport

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

REPORT_NAME = re.compile(
    r"[^.].*\.(json|pickle|pkl)(\.(gz|xz|bz2|zip))?", re.IGNORECASE | re.DOTALL
)


NUMBERED = re.compile(r"(.*)\.(\d{1,9})(\.[^.]*|)", re.DOTALL | re.ASCII)

# A process of its own pays for itself from about this many files on.
FILES_FOR_A_PROCESS = 32
MOST_PROCESSES = 4

Outcome = Union[Report, CommandError]


def read_each(names: Sequence[str], pictures: bool = False) -> tuple[list[Report], list[str]]:
    """Those that can be read, and a line for each that can't."""
    gc.disable()  # Its passes over the many reports already read would double the time.
    files = [_files_in(name) if os.path.isdir(name) else [stand_in_for(name)] for name in names]
    outcomes = iter(_read([file for each in files for file in each], pictures))
    reports: list[Report] = []
    failures: list[str] = []
    for name, its_files in zip(names, files):
        is_folder, before = os.path.isdir(name), len(reports) + len(failures)
        for outcome in itertools.islice(outcomes, len(its_files)):
            if isinstance(outcome, Report):
                reports.append(outcome)
            elif not (is_folder and isinstance(outcome, NotAReport)):
                failures += outcome.args
        if len(reports) + len(failures) == before:
            failures.append(f"{name}: there is no report in this folder")
    return reports, failures


def _read(files: list[str], pictures: bool) -> list[Outcome]:
    """A job's ranks may come to a gigabyte of JSON, so child processes read a share each."""
    count = min(len(os.sched_getaffinity(0)), MOST_PROCESSES, len(files) // FILES_FOR_A_PROCESS)
    count = max(count, 1) if all(map(os.path.isfile, files)) else 1
    own, *shares = (
        files[at * len(files) // count : (at + 1) * len(files) // count] for at in range(count)
    )
    pipes = [_read_in_a_child(share, pictures) for share in shares]
    with Progress("reading reports") as progress:
        outcomes = [_outcome_of(file, pictures) for file in progress.over(own)]
        for share, pipe in zip(shares, pipes):
            try:
                outcomes += pipe.recv()
            except EOFError:
                why = (
                    "the child process that was reading them has ended, perhaps because the host "
                    "ran out of memory"
                )
                raise CommandError(f"can't read {share[0]} and the files after it: {why}") from None
    return outcomes


def _read_in_a_child(files: list[str], pictures: bool) -> Connection:
    import multiprocessing

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def read() -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        ours.close()
        theirs.send([_outcome_of(file, pictures) for file in files])

    with theirs:
        context.Process(target=read, daemon=True).start()
    return ours


def _outcome_of(file: str, pictures: bool) -> Outcome:
    try:
        return read_report(file, pictures)
    except CommandError as error:
        return error.with_traceback(None)  # That would keep all that was parsed.


def read_all(names: Sequence[str], pictures: bool = False) -> list[Report]:
    reports, failures = read_each(names, pictures)
    if failures:
        raise CommandError(*failures)
    return reports


def stand_in_for(name: str) -> str:
    """Only a report at exit gets the name that was asked for. If a signal has ended the job, its
    last report has a number, as in `run.2.json`, and any `run.json` is an earlier job's."""
    folder, file = os.path.split(name)
    try:
        siblings = [
            (os.stat(path).st_mtime_ns, number, path)
            for number, each in _numbered_in(folder).get(os.path.splitext(file), [])
            for path in [os.path.join(folder, each)]
        ]
        if not siblings or (os.path.exists(name) and not _is_of_a_later_job(max(siblings), name)):
            return name
    except (OSError, CommandError):
        return name  # Reading it will say what is wrong.
    latest = max(siblings)[2]
    why = "is from an earlier job" if os.path.exists(name) else "was not written"
    print(printable(f"spillway: {name} {why}, so {latest} is read instead"), file=sys.stderr)
    return latest


def final_report_after(report: Report) -> str:
    """For a numbered report such as `run.1.json`, the file that has its process's end, if any."""
    folder, file = os.path.split(report.file)
    if report.ended_by or not (parts := NUMBERED.fullmatch(file)):
        return ""
    with contextlib.suppress(OSError, CommandError):
        _, last = max(_numbered_in(folder).get((parts[1], parts[3]), [(0, file)]))
        for path in (os.path.join(folder, each) for each in (parts[1] + parts[3], last)):
            other = read_report(path) if os.path.isfile(path) else report
            if other.ended_by and other.process == report.process:
                return path
    return ""


@functools.cache
def _numbered_in(folder: str) -> dict[tuple[str, str], list[tuple[int, str]]]:
    """Each file with its number, by the stem and the extension of the name without that."""
    files: dict[tuple[str, str], list[tuple[int, str]]] = {}
    for file in os.listdir(folder or "."):
        if found := NUMBERED.fullmatch(file):
            files.setdefault((found[1], found[3]), []).append((int(found[2]), file))
    return files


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
