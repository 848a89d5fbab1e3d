"""The holders of a report, which are the variables that keep its tensors alive, in words."""

from __future__ import annotations

from collections.abc import Sequence

from ..model.report import Holder, Report
from ..text import counted, size

MOST_BLAMED = 5


def name_of(holder: Holder) -> str:
    return f"{holder.path} ({holder.where})" if holder.where else holder.path


def described(holder: Holder) -> str:
    if holder.kind == "stopped":
        return holder.path
    return f"{name_of(holder)} kept {size(holder.bytes)} in {counted(holder.tensors, 'tensor')}."


def title(report: Report) -> str:
    return f"These variables kept tensors alive {report.holders_seconds:.1f} s into the run."


def blamed(holders: Sequence[Holder]) -> list[str]:
    """The lines that name holders in a verdict, or in the failure of a test."""
    return [f"Holder: {described(each)}" for each in holders[:MOST_BLAMED]]


def rows(holders: Sequence[Holder], most: int) -> list[list[str]]:
    """Each has the bytes, the tensors and the name. A note that the search stopped always shows."""
    found = [each for each in holders if each.kind != "stopped"]
    listed = [[size(each.bytes), f"{each.tensors:,}", name_of(each)] for each in found[:most]]
    if len(found) > most:
        listed.append(["", "", f"and {counted(len(found) - most, 'smaller holder')}"])
    return listed + [["", "", each.path] for each in holders if each.kind == "stopped"]


def table(report: Report, most: int) -> tuple[list[str], list[list[str]]]:
    header = ["Kept", "Tensors", f"Holder, after {report.holders_seconds:.1f} s"]
    return header, rows(report.holders, most)
